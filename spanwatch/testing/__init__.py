"""Test detectors on the real intake and engine, with a simulated clock."""

from spanwatch.testing.checks import check_detector
from spanwatch.testing.simulation import Simulation, detect
from spanwatch.testing.trace import Trace

__all__ = ["Simulation", "Trace", "check_detector", "detect"]
