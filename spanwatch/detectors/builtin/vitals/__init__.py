"""Tells when an agent, or a model that agents use, has got worse."""
