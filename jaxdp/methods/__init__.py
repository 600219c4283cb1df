"""Rules for the next iterate."""
