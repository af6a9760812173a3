"""Ports that others wrote. Each file is skipped where its library is not installed."""
