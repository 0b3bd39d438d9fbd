"""Turns requests and files into Steps."""
