"""Convert checkpoints between the frameworks, and tell two sets of weights apart.

Nothing here imports a framework, except to read a torch file.
"""
