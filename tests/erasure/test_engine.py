"""What an erasure does to runs that are still going, to orders, and to what fleet detectors keep."""

from copy import deepcopy

import pytest
from msgspec.structs import replace
from prometheus_client import generate_latest

from spanwatch.control.erasures import ERASED, digest_of
from spanwatch.control.records import Erasure, digest
from spanwatch.control.refusals import order_entry
from spanwatch.detectors import Detector, Finding, FleetDetector
from spanwatch.protocol.refusals import TRACE
from spanwatch.protocol.step import Step
from spanwatch.testing import Simulation, Trace
from tests.support.samples import accepted, healthy, looping

ALICE = "alice-4711"
HERS = {"user": ALICE, "session": "chat-4711", "tenant": "acme"}
DAILY = '[[detectors.budget.periods]]\nperiod = "day"\nper = "user"\nsteps = 6\n'


def erase(server: Simulation, dimension: str = "user", value: str = ALICE, **more) -> Erasure:
    server.wait(0.01)
    order = Erasure(f"e{server.now}", dimension, digest(dimension, value), "dpo", server.now, **more)
    server.engine.hear(order)
    server.wait(0.01)
    return order


def held(server: Simulation) -> bytes:
    """All that a checkpoint would save, and what is published."""
    engine = server.engine
    items = [repr(key).encode() + state.dump(key) for state in engine.state().values() for key in state.keys()]  # noqa: SIM118
    return b" ".join([*items, repr([engine.context.published, list(engine.context.orders.commands())]).encode()])


def killed(server: Simulation, trace: Trace) -> bool:
    engine = server.engine
    return (engine.runs.open.get(trace.trace_id) or engine.runs.closed[trace.trace_id]).killed


def begin(server: Simulation, trace: Trace) -> list[Step]:
    """Sends its first span, and returns the rest."""
    first, *rest = server.steps(trace)
    server.send(first)
    return rest


@pytest.mark.parametrize("silence", [0, 4000])
def test_a_run_that_goes_on_is_still_watched_and_brings_nothing_back(silence):
    server, trace = Simulation(config=DAILY.replace("6", "600"), live=True), looping(turns=12, dimensions=HERS)
    rest = begin(server, trace)
    server.wait(silence)
    assert ALICE.encode() in held(server)
    erase(server)
    server.restart()
    server.send(*(replace(step, start=step.start + silence, end=step.end + silence) for step in rest))
    assert killed(server, trace) and b"-4711" not in held(server)


def test_a_run_that_goes_on_is_charged_to_no_new_budget():
    server, trace = Simulation(config=DAILY, live=True), Trace(dimensions=HERS)
    for number in range(10):
        trace.turn("read", {"page": number}, f"page {number}")
    rest = begin(server, trace)
    erase(server)
    server.send(*rest)
    server.play(later := healthy(dimensions=HERS))
    assert not killed(server, trace) and not killed(server, later)
    assert [used[2] for key, used in server.engine.context.published.items() if ALICE in key[2]] == [3]


@pytest.mark.parametrize("verb", ["spare", "pause"])
@pytest.mark.parametrize("dimension", ["session", "user"])
def test_an_order_by_session_still_protects_and_can_be_lifted(verb, dimension):
    server, trace = Simulation(live=True), looping(turns=12, dimensions=HERS)
    server.order(verb, session="chat-4711", seconds=3600)
    orders = server.engine.context.orders
    before, rest = order_entry(*orders.commands()), begin(server, trace)
    erase(server, dimension, HERS[dimension], linked=[digest_of("session", "chat-4711")])
    server.send(*rest)
    [order] = orders.commands()
    assert not killed(server, trace) and b"chat-4711" not in held(server)
    assert order.reason == ERASED and order_entry(order) == before
    server.order("resume", session="chat-4711" if verb == "spare" else order.session)
    assert not list(orders.commands())


def test_an_order_about_an_erased_run_loses_its_reason_and_no_other_does():
    server = Simulation(live=True)
    hers = Trace()
    for target in ({"trace": hers}, {"trace": Trace()}, {"agent": "5"}, {"session": "5"}):
        server.order("spare", **target)
    first, *others = server.engine.context.orders.commands()
    erase(server, value="5", linked=[digest_of(TRACE, hers.trace_id)])
    after, *rest = server.engine.context.orders.commands()
    assert (after.trace_id, after.reason, rest) == (first.trace_id, ERASED, others)


@pytest.mark.parametrize(("pattern", "kills"), [(ALICE, False), ("alice-*", False), ("*", False), ("bob", True)])
def test_a_policy_that_protects_a_run_outlasts_its_erasure(pattern, kills):
    policy = f'[[policy]]\ndimensions = {{ user = "{pattern}" }}\nmax_action = "notify"'
    server, trace = Simulation(config=policy, live=True), looping(turns=12, dimensions=HERS)
    rest = begin(server, trace)
    erase(server)
    server.send(*rest)
    assert killed(server, trace) == kills


def test_a_wildcard_that_arms_a_detector_for_others_does_not_kill_an_erased_run():
    policy = '[[policy]]\ndetector = "truncation"\ndimensions = { user = "trial-*" }\nraise_to = "kill"'
    server, trace = Simulation(config=policy, live=True), Trace(dimensions=HERS).model().model(finish="length").model()
    rest = begin(server, trace)
    erase(server)
    server.send(*rest)
    assert server.engine.runs.open[trace.trace_id].actions["truncation"] != "kill"


@pytest.mark.parametrize("late", [10, 3 * 86400])
@pytest.mark.parametrize("seen", [True, False])
def test_spans_that_come_late_or_again_bring_nothing_back(late, seen):
    server, trace = Simulation(config=DAILY, live=True), healthy(dimensions=HERS)
    steps = server.steps(trace)
    if seen:
        server.send(*deepcopy(steps))
    server.wait(late)
    erase(server)
    server.wait(late)
    for step in steps:
        server.send(step)
        assert b"-4711" not in held(server)


def test_work_that_follows_an_erased_request_is_erased_too():
    server, trace = Simulation(config=DAILY, live=True), accepted({"user.id": ALICE})
    server.play(trace)
    server.wait(10)
    erase(server)
    server.play(trace.model(attributes={"user.id": ALICE}))
    assert len(server.engine.runs.open) == 1 and b"-4711" not in held(server)


class Purchases(FleetDetector):
    dimension = "user"

    def on_report(self, fleet, value):
        fleet.publish(1)
        return Finding(f"{fleet.subject} buys a lot.")


class Buying(Detector):
    companions = (Purchases,)

    def on_step(self, run, step):
        run.report(Purchases, run.dimensions["user"], None)


def test_a_fleet_detector_that_names_its_dimension_loses_that_instance():
    server = Simulation(Buying, live=True)
    server.play(healthy(dimensions=HERS), healthy(dimensions={"user": "bob"}))
    erase(server)
    assert b"-4711" not in held(server) and b"bob" in held(server)


def test_a_task_type_leaves_its_baseline_and_the_metrics():
    server = Simulation(live=True)
    server.play(healthy(dimensions={"task_type": "refund-4711"}))
    server.wait(10)
    assert b"refund-4711" in generate_latest()
    erase(server, "task_type", "refund-4711")
    assert b"refund-4711" not in held(server) + generate_latest()


@pytest.mark.parametrize("value", ["5", "search", "shop-agent", "张伟"])
def test_erasing_a_value_that_no_run_has_changes_nothing(value):
    server = Simulation(config=DAILY.replace("user", "tenant"), live=True)
    server.play(looping(dimensions={"session": value, "tenant": value}), healthy(dimensions={"user": f"{value}0"}))
    server.wait(20)
    before = held(server)
    server.engine.hear(Erasure("e", "user", digest("user", value), "dpo", server.now))
    assert held(server) == before
