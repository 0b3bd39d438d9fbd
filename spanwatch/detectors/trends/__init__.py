"""The statistics that tell when something measured across runs has got worse, and why."""

from spanwatch.detectors.trends.change import Change
from spanwatch.detectors.trends.detector import Details, TrendDetector
from spanwatch.detectors.trends.samples import Reading, Sign

__all__ = ["Change", "Details", "Reading", "Sign", "TrendDetector"]
