"""A run that costs far more than is usual for its agent."""
