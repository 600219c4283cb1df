"""JAX plumbing that knows nothing of MDPs."""
