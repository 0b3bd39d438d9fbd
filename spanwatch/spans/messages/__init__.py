"""Reduces a model call's messages to a Dialogue: fingerprints of what is new in its prompt, and of its output."""

from spanwatch.spans.messages.dialogue import HISTORY, read_dialogue, request_fingerprint

__all__ = ["HISTORY", "read_dialogue", "request_fingerprint"]
