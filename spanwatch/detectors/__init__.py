"""Everything that a detector's author imports."""

from spanwatch.detectors.base import Detector, FleetDetector, state
from spanwatch.detectors.finding import Action, Finding, Verdict
from spanwatch.detectors.run import Fleet, Run, Summary, Totals
from spanwatch.protocol.step import Content, Step

__all__ = [
    "Action",
    "Content",
    "Detector",
    "Finding",
    "Fleet",
    "FleetDetector",
    "Run",
    "Step",
    "Summary",
    "Totals",
    "Verdict",
    "state",
]
