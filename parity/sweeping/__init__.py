"""Comparing every architecture of a library that mirrors transformers."""
