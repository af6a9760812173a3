"""Find which reference weight belongs where, by running the port on candidates."""
