"""Turns OTLP requests into Steps."""

from spanwatch.intake.otlp.decoding import Decoded, Intake, Undecodable

__all__ = ["Decoded", "Intake", "Undecodable"]
