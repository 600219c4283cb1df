"""Which states can reach which."""
