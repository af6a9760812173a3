"""Move weights between the frameworks: find the mapping, apply it, and undo it."""
