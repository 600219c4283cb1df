"""The Bellman equation: backups, choices, criteria and their error bounds."""
