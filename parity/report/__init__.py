"""Show and store results. Nothing here needs a framework."""
