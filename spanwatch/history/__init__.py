"""Stored runs, findings and costs, and the questions that they answer."""
