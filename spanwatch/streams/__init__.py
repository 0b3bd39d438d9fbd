"""Intake, run assembly, the engine and its three hosts."""
