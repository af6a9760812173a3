"""Declared ports, and turning one into two loaded models and their inputs."""
