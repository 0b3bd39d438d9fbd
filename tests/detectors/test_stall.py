import pytest

from spanwatch.detectors.builtin.stall import Stall
from spanwatch.testing import Simulation, Trace


def test_a_run_that_goes_quiet_is_recorded_once():
    simulation = Simulation(Stall)
    simulation.play(Trace().turn("search", {}, "hit").wait(200).model())
    assert simulation.wait(298) == []
    [finding] = simulation.wait(1000)
    assert (finding.action, finding.evidence["last_step"]) == ("record", "gpt-4o")


@pytest.mark.parametrize(
    "trace",
    [
        Trace().model().end(),
        Trace().turn("search", {}, "hit").answer(),
        Trace().model().tool("refund", failed=True, attributes={"error.type": "GraphInterrupt"}),
    ],
    ids=["finished", "answered, with no root", "waiting for a person"],
)
def test_silence_with_a_reason_is_no_stall(trace):
    simulation = Simulation(Stall)
    assert simulation.play(trace) + simulation.wait(1000) == []


def test_a_slow_run_that_keeps_going_is_no_stall():
    trace = Trace()
    for _ in range(5):
        trace.turn("build", {}, "done", seconds=250)
    assert Simulation(Stall).play(trace) == []


def test_its_patience_and_action_are_settings():
    simulation = Simulation(Stall, seconds=30, action="notify")
    simulation.play(Trace().model())
    assert [finding.action for finding in simulation.wait(32)] == ["notify"]
