"""Reduces a tool's arguments and result to fingerprints and flags."""
