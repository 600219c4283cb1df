"""The Bellman operator and its parts: discount, expectation and selection."""
