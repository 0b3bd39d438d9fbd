"""Reads a conversation's messages, in the format of any model's API."""
