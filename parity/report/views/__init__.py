"""What the page and the summary show of a run, worked out apart from how they show it."""
