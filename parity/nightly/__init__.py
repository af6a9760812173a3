"""The nightly run: its stages, its baselines and its history."""
