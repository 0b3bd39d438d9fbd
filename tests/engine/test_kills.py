"""What becomes of a kill, and the fuse, in a live simulation."""

from itertools import permutations
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spanwatch.control.kills import Reason, Status, transition
from spanwatch.control.orders import Orders
from spanwatch.control.records import Command, Receipt, Signal
from spanwatch.control.signals import Signals
from spanwatch.detectors import Detector, Finding
from spanwatch.testing import Simulation, Trace

SENT, FINISHED, WITHDRAWN = ("sent", "signalled"), ("expired", "finished"), ("withdrawn", "withdrawn")


class Forbidden(Detector):
    def on_step(self, run, step):
        action = {"forbidden": "kill", "dubious": "steer"}.get(step.name)
        return action and Finding("Not allowed.", action)


def live(config: str = "") -> Simulation:
    return Simulation(Forbidden, config, live=True, max_action="kill")


def go_on(simulation: Simulation, trace: Trace, calls: int = 6, name: str = "work", seconds: float = 2) -> None:
    for _ in range(calls):
        simulation.play(trace.tool(name, seconds=seconds))


def killed(simulation: Simulation, trace: Trace) -> bool:
    runs = simulation.engine.runs
    return (runs.open.get(trace.trace_id) or runs.closed[trace.trace_id]).summary(with_calls=False).killed


@given(st.lists(st.sampled_from(get_args(Reason)), min_size=1, max_size=4))
def test_a_kill_ends_in_one_place_however_its_news_is_ordered_split_or_repeated(events):
    end = transition(*events)
    for first, *rest in permutations(events):
        assert transition(transition(first, *rest[:1]).reason, *rest[1:], first) == end


def test_every_status_has_a_reason():
    assert {transition(reason).status for reason in get_args(Reason)} == set(get_args(Status))


@pytest.mark.parametrize("target", ["trace", "agent", "session"])
@pytest.mark.parametrize("restart", [False, True])
def test_a_run_that_is_spared_after_its_signal_has_not_ignored_it_and_can_be_killed_again(target, restart):
    simulation, trace = live(), Trace("shop", dimensions={"session": "s1"}).tool("forbidden")
    aim = {"trace": {"trace": trace}, "agent": {"agent": "shop"}, "session": {"session": "s1"}}[target]
    simulation.play(trace)
    simulation.order("spare", **aim)
    if restart:
        simulation.restart()
    go_on(simulation, trace, name="forbidden")
    assert simulation.kills(trace) == [WITHDRAWN]
    assert not killed(simulation, trace)
    simulation.order("resume", **aim)
    go_on(simulation, trace, 1, "forbidden")
    assert simulation.kills(trace) == [WITHDRAWN, SENT]
    assert killed(simulation, trace)


def test_an_operator_can_kill_a_spared_run_and_kill_it_again():
    simulation, trace = live(), Trace().tool("forbidden")
    simulation.play(trace)
    simulation.order("spare", trace)
    simulation.order("kill", trace)
    simulation.order("kill", trace)
    assert simulation.kills(trace) == [WITHDRAWN, SENT, SENT]


def test_standing_orders_kill_a_run_once():
    simulation, trace = live(), Trace("shop")
    for _ in range(3):
        simulation.order("kill", agent="shop", seconds=600)
    go_on(simulation, trace)
    assert len(simulation.signals) == 1


def test_a_run_that_outlasts_its_signal_gets_a_new_one_each_hour():
    simulation, trace = live(), Trace()
    go_on(simulation, trace, 80, "forbidden", seconds=100)
    assert len({signal.id for signal in simulation.signals}) == len(simulation.signals) == 3


@pytest.mark.parametrize("seconds", [0, 60, 3 * 86400])
def test_a_kill_of_a_run_that_has_finished_leaves_it_a_success(seconds):
    simulation, trace = live(), Trace().answer().end()
    simulation.play(trace)
    simulation.wait(seconds)
    simulation.order("kill", trace)
    assert simulation.kills(trace) == [FINISHED]
    assert seconds > 86400 or not killed(simulation, trace)


@pytest.mark.parametrize(
    ("root", "state", "is_killed"),
    [({}, FINISHED, False), ({"failed": True}, SENT, True), ({"attributes": {"spanwatch.killed": True}}, SENT, True)],
)
def test_a_root_that_comes_after_the_kill_tells_whether_it_was_too_late(root, state, is_killed):
    simulation, trace = live(), Trace().answer()
    simulation.play(trace)
    simulation.order("kill", trace)
    simulation.play(trace.end(**root))
    assert (simulation.kills(trace), killed(simulation, trace)) == ([state], is_killed)


@pytest.mark.parametrize("receipt_first", [False, True])
def test_an_agent_that_confirms_its_stop_was_killed_even_if_its_root_does_not_say_so(receipt_first):
    simulation, trace = live(), Trace().tool("forbidden")
    simulation.play(trace)
    receipt = Receipt(signal_id=simulation.signals[0].id, trace_id=trace.trace_id, status="stopped")
    if receipt_first:
        simulation.engine.hear(receipt)
    simulation.play(trace.end())
    simulation.wait(60)
    simulation.engine.hear(receipt)
    assert killed(simulation, trace)
    assert [run.summary.killed for run in simulation.engine.drain().closed] == [True] * (not receipt_first)


def test_a_kill_of_an_idle_run_names_its_agent_so_that_alerts_wait_for_a_receipt():
    simulation, trace = live(), Trace("shop", attributes={"spanwatch.run.id": "ab" * 8}).model()
    simulation.play(trace)
    simulation.wait(1000)
    simulation.order("kill", trace)
    assert [signal.agent for signal in simulation.signals] == ["shop"]


def test_a_kill_of_a_trace_that_never_comes_expires_or_is_withdrawn():
    simulation, forgotten, spared = live(), Trace(), Trace()
    simulation.order("kill", forgotten)
    simulation.order("kill", spared)
    simulation.order("spare", spared)
    simulation.wait(3601)
    assert (simulation.kills(forgotten), simulation.kills(spared)) == ([("expired", "lapsed")], [WITHDRAWN])


def withheld(simulation: Simulation, *traces: Trace, together: bool = False) -> list[str]:
    return [finding.withheld for finding in simulation.play(*traces, together=together)]


def bad(count: int, name: str = "forbidden") -> list[Trace]:
    return [Trace().tool(name, seconds=0.01) for _ in range(count)]


@pytest.mark.parametrize("restart", [False, True])
def test_a_few_loops_among_many_healthy_open_runs_do_not_blow_the_fuse(restart):
    simulation = live()
    simulation.play(*(Trace().model() for _ in range(1000)), together=True)
    if restart:
        simulation.restart()
    assert withheld(simulation, *bad(30)) == [""] * 30


def test_the_fuse_blows_once_half_of_many_open_runs_have_drawn_a_kill():
    simulation, traces = live(), [Trace().model() for _ in range(400)]
    simulation.play(*traces, together=True)
    reasons = withheld(simulation, *(trace.tool("forbidden") for trace in traces), together=True)
    assert reasons == [""] * 201 + ["fuse"] * 199


def test_a_blown_fuse_withholds_steers_too():
    simulation = live()
    simulation.play(*bad(20))
    assert withheld(simulation, *bad(1, "dubious")) == ["fuse"]


@pytest.mark.parametrize("hold", ["pause", "kill"])
def test_the_fuse_hears_the_same_whatever_operators_have_ordered(hold):
    simulation = live()
    simulation.order(hold, agent="test-agent", seconds=600)
    simulation.play(*(Trace().model().tool("forbidden") for _ in range(5)))
    assert simulation.engine.fleets.instances["fuse", "test-agent", ""].detector.history == b"\1" * 5


@pytest.mark.parametrize("aim", [{"trace_id": "ab" * 16}, {"agent": "shop"}, {"session": "s1"}])
@pytest.mark.parametrize("spare_first", [False, True])
def test_a_withdrawn_signal_is_never_served_again_and_a_later_one_is(aim, spare_first):
    simulation, trace = live(), Trace("shop", dimensions={"session": "s1"}).tool("forbidden")
    trace.trace_id = "ab" * 16
    simulation.play(trace)
    simulation.wait(10)
    simulation.order("kill", trace)
    early, late = simulation.signals
    spare = Command(id="s", verb="spare", author="", reason="", time=early.time + 5, until=early.time + 6, **aim)
    signals = Signals(lambda: simulation.now)
    for record in [spare, early] if spare_first else [early, spare]:
        signals.hear(record)
    signals.expire()
    signals.hear(early)
    assert signals.matching((), ()) == []
    signals.hear(late)
    assert [signal.id for signal in signals.matching((), ())] == [late.id]


def test_a_signal_does_not_name_its_session():
    simulation = live()
    simulation.play(Trace(dimensions={"session": "ann@example.com"}).tool("forbidden"))
    assert [isinstance(signal, Signal) and "ann@" in repr(signal) for signal in simulation.signals] == [False]


def test_an_order_touches_no_order_with_another_target():
    reads = 0

    class Watched(Command):
        def __getattribute__(self, name):
            nonlocal reads
            reads += 1
            return super().__getattribute__(name)

    orders = Orders(lambda: 10.0)
    for number in range(100):
        orders.hear(Watched(id=str(number), verb="kill", author="", reason="", time=0, until=99, session=f"s{number}"))
    reads = 0
    for verb in ("kill", "spare", "resume"):
        orders.hear(Command(id=verb, verb=verb, author="", reason="", time=1, until=99, session="other"))
    orders.expire()
    assert (reads, len(orders.kills), len(orders.holds)) == (0, 100, 0)


def test_a_checkpoint_leaves_a_run_as_it_was(monkeypatch):
    monkeypatch.setattr("spanwatch.engine.packing.UNPACKED_SPANS", 0)
    simulation, trace = live(), Trace().model()
    simulation.play(trace)
    runs = simulation.engine.runs
    before = repr(runs.open[trace.trace_id])
    assert runs.dump(trace.trace_id) == runs.dump(trace.trace_id)
    assert repr(runs.open[trace.trace_id]) == before


def test_a_detector_sees_what_others_have_called_for_even_if_it_was_withheld():
    simulation, trace = live("shadow = true"), Trace().tool("dubious")
    simulation.play(trace)
    run = simulation.engine.runs.open[trace.trace_id]
    assert (run.actions, run.killed) == ({"forbidden": "steer"}, False)
