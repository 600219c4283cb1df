"""Discounted, total and average reward."""
