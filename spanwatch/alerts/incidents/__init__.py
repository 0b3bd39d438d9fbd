"""Groups findings into incidents, and decides when each speaks."""
