"""One adapter for each framework. Nothing else in the package imports torch or MindSpore."""
