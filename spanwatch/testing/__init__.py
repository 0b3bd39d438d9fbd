"""Test detectors on the real intake and engine, with a simulated clock."""

from spanwatch.testing.trace import Trace

__all__ = ["Trace"]
