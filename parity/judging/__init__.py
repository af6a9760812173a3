"""Measure errors, apply limits and name the culprits."""
