"""Reads spans from files."""
