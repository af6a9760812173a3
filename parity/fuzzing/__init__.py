"""Fuzzing: draw configs and inputs, shrink a failure, and say what it takes to show it."""
