import time

import pytest

from spanwatch.detectors import Detector, Finding, FleetDetector, state
from spanwatch.detectors.builtin import BUILT_IN
from spanwatch.detectors.loading import find_class
from spanwatch.testing import Trace, check_detector

# Settings under which the probe's runs reach every part of the detector.
EAGER = {
    "budget": {
        "run": {"steps": 12, "seconds": 60},
        "session": {"tokens": 50_000},
        "periods": [{"period": "day", "usd": 2}],
    },
    "cost_spike": {"warm_up": 5, "window": 20, "multiple": 1.5},
    "quality": {"warm_up": 5, "floors": {"accuracy": 0.2}},
    "stall": {"seconds": 20},
    "tool_failure_rate": {"ceiling": 0.01},
}


@pytest.mark.parametrize("path", BUILT_IN)
def test_every_built_in_detector_passes(path):
    detector = find_class(path)
    check_detector(detector, **EAGER.get(detector.name, {}))


class ReadsTheClock(Detector):
    seen: float = state(0.0)

    def on_step(self, run, step):
        self.seen = time.time()


class SharesAVariable(Detector):
    _seen = []

    def on_close(self, run):
        self._seen.append(run.trace_id)
        return Finding(f"Run {len(self._seen)}")


class CountsInASetting(Detector):
    calls: int = 0

    def on_step(self, run, step):
        self.calls += 1


class HidesItsCount(Detector):
    _calls = 0

    def on_step(self, run, step):
        self._calls += 1
        return Finding("Many calls") if self._calls > 5 else None


class ComesBackAsAList(Detector):
    last: object = state(None)

    def on_step(self, run, step):
        if isinstance(self.last, list):
            return Finding("That was a tuple")
        self.last = (step.name,)
        return None


class KeepsEveryRefund(Detector):
    refunds: list[int] = state([])

    def on_step(self, run, step):
        if step.name == "refund":
            self.refunds.append(1)


class KeepsEveryRun(FleetDetector):
    runs: list[str] = state([])

    def on_close(self, fleet, run):
        self.runs.append(run.trace_id)


class ExpectsTokens(Detector):
    kinds = ("model",)

    def on_step(self, run, step):
        return Finding("Large") if step.input_tokens > 10**6 else None


@pytest.mark.parametrize(
    ("detector", "message"),
    [
        (ReadsTheClock, "not repeatable"),
        (SharesAVariable, "not repeatable"),
        (CountsInASetting, "sets self.calls"),
        (HidesItsCount, "differently after a restart"),
        (ComesBackAsAList, "differently after a restart"),
        (KeepsEveryRefund, "keeps growing as one run gets longer"),
        (KeepsEveryRun, "keeps growing as more runs end|over 256 KiB"),
        (ExpectsTokens, "TypeError"),
    ],
)
def test_a_faulty_detector_fails(detector, message):
    with pytest.raises(AssertionError, match=message):
        check_detector(detector, Trace().tool("refund").end())
