"""Incidents and their delivery."""
