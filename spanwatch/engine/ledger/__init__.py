"""Counts each of a run's calls once."""
