"""Say why a culprit is wrong, by reproducing its numbers from the reference."""
