"""The steady clock, and what the stages do when it has to be set."""

from types import SimpleNamespace

import pytest

from spanwatch.common import clock
from spanwatch.control.signals import Signals
from spanwatch.detectors.builtin.budget.detector import Budget
from spanwatch.history import History
from spanwatch.history.settings import HistorySettings
from spanwatch.testing import Simulation, Trace
from tests.history.making import DAY, NOW, run
from tests.support.samples import looping

STEPS = [1200, -1200, 40 * DAY, -40 * DAY]


@pytest.fixture
def machine(monkeypatch):
    machine = SimpleNamespace(uptime=100.0, error=0.0)
    monkeypatch.setattr(clock, "uptime", lambda: machine.uptime)
    monkeypatch.setattr(clock, "time", SimpleNamespace(time=lambda: NOW + machine.uptime + machine.error))
    return machine


def reviews(steady, machine, seconds):
    """Lets time pass, and says how often the clock was set."""
    times_set = 0
    for _ in range(seconds):
        machine.uptime += 1
        times_set += steady.review()
    return times_set


@pytest.mark.parametrize("step", STEPS)
def test_only_a_step_that_lasts_is_followed(step, machine):
    steady = clock.SteadyClock()
    for machine.error in (step, 0, step, 2 * step):
        assert reviews(steady, machine, 290) == 0
        assert steady.now() == NOW + machine.uptime
    assert reviews(steady, machine, 1000) == 1
    assert steady.now() == NOW + machine.uptime + 2 * step


@pytest.mark.parametrize("step", STEPS)
def test_a_worker_goes_by_the_broker_whatever_its_own_clock_says(step, machine):
    machine.error = step
    steady = clock.SteadyClock()
    steady.hear_broker(NOW + machine.uptime, asked=machine.uptime)
    assert reviews(steady, machine, 1000) == 0
    assert steady.now() == NOW + machine.uptime


@pytest.mark.parametrize("step", STEPS)
def test_a_step_of_the_brokers_clock_is_followed_only_if_it_is_heard_again_later(step, machine):
    steady = clock.SteadyClock()
    for error in (0, step, 0, step):
        steady.hear_broker(NOW + machine.uptime + error, asked=machine.uptime)
        assert reviews(steady, machine, 1000) == 0  # idle, so the broker is not heard
    steady.hear_broker(NOW + machine.uptime + step, asked=machine.uptime)
    assert reviews(steady, machine, 1) == 1
    assert steady.now() == NOW + machine.uptime + step


def test_a_slow_answer_of_the_broker_is_no_step(machine):
    steady = clock.SteadyClock()
    steady.hear_broker(NOW + machine.uptime - 20, asked=machine.uptime - 25)
    assert reviews(steady, machine, 1000) == 0
    assert steady.now() == NOW + machine.uptime


@pytest.mark.parametrize("saved", [b"", b"[]", b'{"another boot": 5}'])
def test_a_saved_time_that_is_damaged_or_from_another_boot_is_ignored(saved, machine, tmp_path):
    (path := tmp_path / "clock.json").write_bytes(saved)
    (steady := clock.SteadyClock()).resume(path)
    assert steady.now() == NOW + machine.uptime


@pytest.mark.parametrize("step", STEPS)
def test_a_step_of_the_agents_clock_spends_no_time_budget(step):
    simulation = Simulation(Budget, live=True, run={"seconds": 300})
    trace = Trace().turn("read", {"page": 1}, "one")
    simulation.play(trace)
    simulation.wait(5)
    for late in simulation.steps(trace.turn("read", {"page": 2}, "two")):
        late.start, late.end, late.arrival = late.start + step, late.end + step, simulation.now
        simulation.engine.take([late])
    assert simulation.wait(200) == []
    assert [finding.action for finding in simulation.wait(100)] == ["notify", "kill"]


def test_a_run_closes_on_time_after_the_clock_is_set_back_and_stays_the_same_run():
    simulation = Simulation(live=True)
    simulation.play(trace := Trace().answer().end())
    before = simulation.engine.runs.open[trace.trace_id].summary(with_calls=False)
    simulation.restart(outage=-40 * DAY)
    simulation.wait(10)
    assert simulation.engine.runs.closed[trace.trace_id].first_arrival == before.first_arrival


def served(simulation: Simulation, trace: Trace) -> str:
    """What an agent would be told by a server that has heard all of it."""
    signals = Signals(lambda: simulation.now)
    for record in simulation.records:
        signals.hear(record)
    return signal.action if (signal := signals.strongest(trace.trace_id)) else ""


def test_a_spare_that_was_lifted_before_the_clock_was_set_back_withholds_no_kill():
    simulation = Simulation(live=True)
    simulation.order("spare", agent="shop")
    simulation.order("resume", agent="shop")
    simulation.now -= 7200
    simulation.play(trace := looping("shop", turns=20))
    assert served(simulation, trace) == "kill"
    simulation.order("spare", agent="shop")
    assert (served(simulation, trace), simulation.kills(trace)[-1].status) == ("", "withdrawn")


@pytest.mark.parametrize("restart", [False, True])
def test_what_is_ordered_after_the_clock_is_set_back_overrules_what_came_before(restart):
    simulation = Simulation(live=True)
    simulation.play(killed := looping("shop", turns=20))
    simulation.order("pause", agent="paused")
    simulation.order("kill", agent="doomed")
    if restart:
        simulation.restart(outage=-7200)
    else:
        simulation.now -= 7200
    simulation.engine.context.orders.expire()  # as at each tick of a server
    simulation.order("spare", killed)
    simulation.order("resume", agent="paused")
    simulation.play(Trace("bystander").model(), later := Trace("doomed").model(), loop := looping("paused", turns=20))
    assert [served(simulation, trace) for trace in (killed, later, loop)] == ["", "", "kill"]


def test_history_is_aged_only_by_a_leap_that_has_lasted(tmp_path):
    now = NOW
    history = History(tmp_path / "history.db", HistorySettings(), lambda: now)
    history.write(summaries=[run(1)])

    def runs_left(hours):
        nonlocal now
        for _ in range(hours):
            now += 3600
            history.prune(history.believed_time(3600))
        with history.read() as db:
            return db.execute("SELECT count(*) FROM runs").fetchone()[0]

    assert runs_left(1) == 1
    for leap in (40 * DAY, -40 * DAY, 40 * DAY):
        now += leap
        assert runs_left(30) == 1
    assert runs_left(15) == 0
    history.close()
