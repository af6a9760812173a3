"""Prepare the inputs and record the reference."""
