"""The public solvers and their arguments."""
