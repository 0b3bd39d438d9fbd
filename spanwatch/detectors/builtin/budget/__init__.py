"""Limits on what a run, a tenant or an agent may spend."""
