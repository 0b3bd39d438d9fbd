"""Gets notifications to their destinations."""
