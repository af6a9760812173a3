"""Measure MindSpore's kernels and defaults against torch's, for ``parity doctor`` and pytest."""
