"""Writes the history file, and works out each run's figures as it is stored."""
