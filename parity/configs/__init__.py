"""Read, shrink and translate transformers configs."""
