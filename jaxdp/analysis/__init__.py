"""What a policy does: visits, long-run shares and sampled paths."""
