import pytest

from spanwatch.detectors import Detector, Finding
from spanwatch.intake.otlp import Intake
from spanwatch.testing import Simulation, Trace, detect


class Slow(Detector):
    def on_timer(self, run):
        return Finding("Still going") if run.now - run.first_arrival > 60 else None


def full(**options):
    trace = Trace("shop", dimensions={"tenant": "acme"}, **options).turn("search", {"q": "é"}, [], seconds=2)
    return trace.tool("pay", failed=True).answer(input_tokens=7).score("accuracy", 0.5).end()


def test_protobuf_and_json_hold_the_same_spans():
    trace = full()
    steps = Intake().protobuf(trace.protobuf(), None).steps
    assert Intake().json(trace.json(), None).steps == steps
    assert [step.kind for step in steps] == ["model", "tool", "tool", "model", "evaluation", "agent"]
    assert {(step.trace_id, step.agent, step.dimensions["tenant"]) for step in steps} == {
        (trace.trace_id, "shop", "acme")
    }
    assert (steps[1].empty, steps[2].failed, steps[3].input_tokens) == (True, True, 7)
    assert steps[4].scores == {"accuracy": 0.5}


def test_bodies_can_be_sliced_and_joined():
    one, two = full(), full()
    steps = Intake().protobuf(one.protobuf(slice(2)) + two.protobuf(slice(-1, None)), None).steps
    assert [step.span_id for step in steps] == [one.spans[0].span_id, one.spans[1].span_id, two.root_id]


def test_a_seed_fixes_the_ids():
    assert full(seed=1, start=0).protobuf() == full(seed=1, start=0).protobuf()
    assert full().trace_id != full().trace_id


def test_timers_run_on_the_simulated_clock():
    simulation = Simulation(Slow)
    simulation.play(Trace().model())
    assert simulation.wait(55) == []
    assert len(simulation.wait(20)) == 1


def test_only_the_given_detector_runs_and_with_none_all_do():
    cut = Trace().model(finish="length").end()
    assert detect(Slow, cut) == []
    assert [finding.detector for finding in detect(None, cut)] == ["truncation"]
    assert detect(None, cut, config="[detectors.truncation]\nenabled = false") == []


def test_a_detector_that_raises_fails_the_test():
    class Broken(Detector):
        def on_step(self, run, step):
            return 1 / 0

    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        detect(Broken, Trace().model())
