"""Turns OTLP requests into Steps."""

from spanwatch.streams.intake.intake import Decoded, Intake, Undecodable

__all__ = ["Decoded", "Intake", "Undecodable"]
