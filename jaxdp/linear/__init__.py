"""The linear system of a policy, and its solvers."""
