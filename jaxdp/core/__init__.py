"""JAX plumbing, input conversion and status codes."""
