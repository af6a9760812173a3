"""Decode with either model, and compare what the two generate."""
