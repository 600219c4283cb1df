"""One infinite-horizon solve, from a checked model to a `Solution`. Start at `solve.py`."""
