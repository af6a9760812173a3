"""The backward pass: its record, its isolation, and its culprits."""
