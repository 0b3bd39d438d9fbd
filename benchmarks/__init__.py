"""Measures spanwatch beside its baselines. docs/performance.md has the method."""
