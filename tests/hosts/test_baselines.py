"""What 0.2.0's fleet detectors had learned is still known."""

import msgspec
import pytest

from spanwatch.migrations.baselines import with_monitor
from spanwatch.testing import Simulation, Trace
from spanwatch.testing.simulation import EPOCH

CALM = [0.0, False, 0, 0.0]
CACHED = {"gen_ai.usage.cache_read.input_tokens": 1000}


@pytest.mark.parametrize(
    ("detector", "subject", "state", "bad_run", "runs", "figures"),
    [
        (
            "failure_rate",
            "search",
            {"rate": [CALM, 500.0, 10.0, 0.0, 0], "excess": CALM},
            lambda: Trace().tool("search", failed=True),
            5,
            "2% → 100%",
        ),
        (
            "empty_rate",
            "search",
            {"rate": [CALM, 500.0, 20.0, 0.0, 0], "silent_runs": None},
            lambda: Trace().tool("search", {}, []),
            6,
            "4% → 100%",
        ),
        (
            "score_history",
            "accuracy",
            {"runs": 500, "mean": 0.8, "variance": 0.0025, "alarm": CALM},
            lambda: Trace().answer().score("accuracy", 0.5),
            6,
            "0.8 → 0.5",
        ),
        (
            "cache_miss",
            "",
            {"usual": [500, 0.8, 0.02, 0.01, 10_000.0, ""]},
            lambda: Trace().answer(input_tokens=10_000, attributes=CACHED),
            21,
            "80% → 10%",
        ),
    ],
)
def test_a_change_straight_after_the_upgrade_is_found(detector, subject, state, bad_run, runs, figures):
    simulation = Simulation()
    saved = msgspec.msgpack.encode([[1, state], 500, EPOCH, {}, None, EPOCH])
    simulation.engine.fleets.restore((detector, "test-agent", subject), with_monitor(detector, saved))
    found = simulation.play(*(bad_run().end() for _ in range(runs))) + simulation.finish()
    [change] = [finding for finding in found if finding.title]
    assert figures in change.summary
