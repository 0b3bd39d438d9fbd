"""Code that only reads what an earlier release stored."""
