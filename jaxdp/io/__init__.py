"""Models from other libraries and from tables."""
