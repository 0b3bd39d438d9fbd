"""Reduces a model call's messages to a Dialogue: fingerprints of what is new in its prompt, and of its output."""
