"""Policy, the fuse and operators' orders, on a live engine with a clock that stands still."""

import tomllib

import pytest

from spanwatch.control.records import Command, FindingRecord, Receipt, Signal
from spanwatch.detectors import Detector, Finding
from spanwatch.engine.engine import Engine
from spanwatch.settings import Settings
from spanwatch.testing import Trace
from tests.support.samples import healthy, looping


class Trigger(Detector):
    def on_step(self, run, step):
        return Finding("no", action="kill", tool=step.name) if step.name == "forbidden" else None


class Live:
    def __init__(self, config: str = "") -> None:
        self.now = 1.8e9
        self.engine = Engine(Settings.model_validate(tomllib.loads(config)), lambda: self.now, [Trigger])

    def play(self, trace: Trace, spans: slice = slice(None), late: float = 0) -> list:
        self.engine.take(self.engine.context.intake.protobuf(trace.protobuf(spans), self.now - late).steps)
        return self.engine.drain().records

    def wait(self, seconds: float) -> None:
        self.now += seconds
        self.engine.advance(self.now)

    def order(self, verb: str, seconds: float = 0, **target: str) -> list:
        self.now += 0.001
        command = Command(
            id=str(self.now), verb=verb, author="ops", reason="why", time=self.now, until=self.now + seconds, **target
        )
        self.engine.hear(command)
        return self.engine.drain().records


def kills(records: list) -> list[Signal]:
    return [record for record in records if isinstance(record, Signal) and record.action == "kill"]


def withheld(records: list) -> list[str]:
    return [record.withheld for record in records if isinstance(record, FindingRecord) and record.action == "kill"]


@pytest.mark.parametrize(
    ("config", "action"),
    [
        ("", "notify"),
        ("[[policy]]\nmax_action = 'kill'", "notify"),
        ("[detectors.trigger]\nmax_action = 'kill'", "kill"),
        ("[[policy]]\ndetector = 'trigger'\nagent = 'shop-*'\nmax_action = 'kill'", "kill"),
        ("[[policy]]\ndetector = 'trigger'\nagent = 'other'\nmax_action = 'kill'", "notify"),
        ("[[policy]]\ntool = 'forbidden'\nmax_action = 'record'", "record"),
        ("[[policy]]\ndimensions = { tenant = 'acme' }\nmax_action = 'record'", "record"),
        ("[[policy]]\ndimensions = { user = '*' }\nmax_action = 'record'", "notify"),
    ],
)
def test_a_custom_detector_goes_as_far_as_policy_says(config, action):
    records = Live(config).play(Trace("shop-agent", dimensions={"tenant": "acme"}).tool("forbidden"))
    assert records[0].action == action
    assert len(kills(records)) == (action == "kill")


def test_policy_can_raise_a_finding_to_a_kill():
    records = Live("[[policy]]\ndetector = 'truncation'\nraise_to = 'kill'").play(
        Trace().model(finish="length").tool("act", {}, "done").answer()
    )
    assert [signal.detector for signal in kills(records)] == ["truncation"]


@pytest.mark.parametrize("reason", ["shadow", "paused", "spared", "stale"])
def test_a_withheld_kill_keeps_its_action_and_id(reason):
    trace, live = looping(dimensions={"session": "s1"}), Live(f"shadow = {str(reason == 'shadow').lower()}")
    (wanted,) = kills(Live().play(trace))
    if reason == "paused":
        live.order("pause", 60)
    if reason == "spared":
        live.order("spare", 60, session="s1")
    records = live.play(trace, late=3600 if reason == "stale" else 0)
    assert not [record for record in records if isinstance(record, Signal)]
    assert [(found.id, found.withheld) for found in records if found.action == "kill"] == [(wanted.id, reason)]


def test_a_run_that_is_still_stuck_when_the_pause_ends_is_killed_then():
    live, trace = Live(), looping(turns=10)
    live.order("pause", 60)
    assert withheld(live.play(trace, slice(16))) == ["paused"]
    live.order("resume")
    assert len(kills(live.play(trace, slice(16, None)))) == 1


def test_the_fuse_blows_spares_budgets_and_mends():
    live = Live("[detectors.budget]\nrun = { tokens = 50_000 }")
    assert [withheld(live.play(looping()))[0] for _ in range(22)] == [""] * 20 + ["fuse"] * 2
    assert kills(live.play(looping("another-agent")))
    assert [signal.detector for signal in kills(live.play(Trace("shop-agent").model(input_tokens=60_000)))] == [
        "budget"
    ]
    for _ in range(25):
        live.play(healthy())
    live.wait(10)
    assert kills(live.play(looping()))


def test_an_operator_kills_the_runs_of_an_agent_that_have_begun_and_no_others():
    live, going, silent = Live(), Trace("shop").model(), Trace("shop").model(seconds=30)
    live.play(going), live.play(Trace("other").model()), live.play(healthy("shop"))
    assert [(s.trace_id, s.author) for s in kills(live.order("kill", agent="shop"))] == [(going.trace_id, "ops")]
    live.wait(10)
    assert kills(live.play(silent))
    assert not kills(live.play(Trace("shop").model(seconds=1)))


def test_a_trace_can_be_killed_before_its_first_span_under_the_same_id():
    live, trace = Live(), Trace().model()
    (early,) = kills(live.order("kill", trace_id=trace.trace_id))
    assert [signal.id for signal in kills(live.play(trace))] == [early.id]


def test_calls_that_keep_coming_after_a_kill_are_reported_once_and_those_in_flight_never():
    live, trace = Live(), looping(turns=14)
    assert not [record for record in live.play(trace, slice(18)) if isinstance(record, Receipt)]
    live.wait(5)
    assert not live.play(trace, slice(18, 20))
    assert [record.status for record in live.play(trace, slice(20, None))] == ["ignored"]


def test_an_agent_with_the_library_that_has_not_confirmed_may_be_reconnecting_and_ignores_nothing():
    live, trace = Live(), Trace("shop", attributes={"spanwatch.run.id": "00000000000000ab"})
    for _ in range(40):
        trace.turn("search", {"order": 7}, ["Order 7 is in transit."])
    assert kills(live.play(trace, slice(60)))
    live.wait(5)
    assert not [record for record in live.play(trace, slice(60, None)) if isinstance(record, Receipt)]
