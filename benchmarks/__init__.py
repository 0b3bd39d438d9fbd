"""Measures spanwatch beside its baselines. docs/evidence.md has the method."""
