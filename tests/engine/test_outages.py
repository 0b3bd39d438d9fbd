"""Time in which the server could not hear counts towards no timer, and new settings reach every run's timers."""

import pytest

from spanwatch.detectors import Finding, FleetDetector, state
from spanwatch.detectors.builtin.budget.detector import Budget
from spanwatch.engine import packing
from spanwatch.engine.outages import RETURN_SECONDS, Outages
from spanwatch.settings import Settings
from spanwatch.testing import Simulation, Trace

HOUR, WEEK = 3600, 7 * 86400
TIME_BUDGET = Settings.model_validate({"detectors": {"budget": {"run": {"seconds": 20}}}})


def hanging() -> Trace:
    return Trace().turn("read", {"page": 1}, "one")


def actions(findings: list) -> list[str]:
    return [finding.action for finding in findings]


@pytest.mark.parametrize("outage", [10, HOUR, WEEK])
def test_a_run_that_ended_during_an_outage_is_within_its_time_budget(outage):
    simulation, trace = Simulation(Budget, live=True, run={"seconds": 10}), hanging()
    simulation.play(trace)
    simulation.wait(4)
    simulation.restart(outage)
    simulation.wait(15)  # its exporter takes a while to try again
    simulation.play(trace.end())
    simulation.wait(6)
    assert (simulation.findings, len(simulation.engine.runs.open)) == ([], 0)


@pytest.mark.parametrize("outages", [[HOUR], [WEEK], [100, HOUR, 100]])
def test_timers_go_on_from_where_they_stood(outages):
    simulation, trace = Simulation(Budget, live=True, run={"seconds": 300}), hanging()
    simulation.play(trace)
    heard = simulation.now
    for outage in outages:
        simulation.wait(200 / len(outages))
        simulation.restart(outage)
        simulation.wait(RETURN_SECONDS)
    assert simulation.findings == []
    assert actions(simulation.wait(90)) == ["notify"]
    assert actions(simulation.wait(10)) == ["kill"]
    assert len(simulation.signals) == 1
    assert simulation.engine.runs.open[trace.trace_id].summary(with_calls=False).last_arrival == heard


def test_a_run_that_is_heard_again_is_timed_by_its_own_spans():
    config = f"[runs]\nidle_seconds = {WEEK}"
    simulation, trace = Simulation(Budget, config, live=True, run={"seconds": 2 * HOUR}, warn_at=0.99), hanging()
    simulation.play(trace)
    simulation.restart(1.5 * HOUR)
    simulation.wait(0.4 * HOUR)
    simulation.play(trace.model(seconds=1.9 * HOUR))
    assert actions(simulation.wait(0.11 * HOUR)) == ["notify", "kill"]


@pytest.mark.parametrize("outage", [HOUR, WEEK])
def test_open_runs_neither_stall_nor_close_and_closed_ones_are_still_known(outage):
    simulation, going, done = Simulation(live=True), hanging(), Trace().answer().end()
    simulation.play(done, going)
    simulation.wait(10)
    simulation.restart(outage)
    simulation.wait(10)
    runs = simulation.engine.runs
    assert (simulation.findings, list(runs.open), list(runs.closed)) == ([], [going.trace_id], [done.trace_id])


def test_a_closed_run_is_kept_for_a_day_of_listening():
    simulation, done = Simulation(live=True), Trace().answer().end()
    simulation.play(done)
    simulation.wait(10)
    simulation.restart(WEEK)
    simulation.wait(23 * HOUR)
    assert list(simulation.engine.runs.closed) == [done.trace_id]
    simulation.wait(2 * HOUR)
    assert not simulation.engine.runs.closed


def test_outages_in_quick_succession_excuse_no_second_twice():
    outages = Outages()
    outages.add(100, 200)
    outages.add(205, 300)
    outages.add(301, 302)
    assert outages.deadline(90, 50) == 300 + RETURN_SECONDS + 40


def test_what_came_through_a_topic_during_an_outage_needs_no_excuse():
    outages = Outages()
    outages.note(100)
    outages.add(0, 1000, reach=outages.latest)
    outages.add(0, 1002, reach=outages.latest)  # from a second worker
    assert outages.deadline(90, 5) == 95
    assert outages.deadline(90, 50) > 1040
    assert outages.deadline(500, 50) == 550
    assert outages.deadline(1003, 50) == 1053


class Pulse(FleetDetector):
    timer_seconds = 60
    resolve_after = 600
    beats: int = state(0)

    def on_step(self, fleet, step):
        return Finding("Trouble.")

    def on_timer(self, fleet):
        self.beats += 1


def test_a_fleet_is_not_asked_and_its_trouble_does_not_end_until_agents_could_come_back():
    simulation = Simulation(Pulse, live=True)
    simulation.play(Trace().model())
    simulation.restart(400 * 86400)
    simulation.wait(RETURN_SECONDS - 1)
    [fleet] = [each for each in simulation.engine.fleets.instances.values() if each.key[0] == "pulse"]
    assert fleet.detector.beats == 0
    simulation.wait(2)
    assert fleet.detector.beats == 1
    assert simulation.wait(590) == []
    assert [finding.resolved for finding in simulation.wait(15)] == [True]


@pytest.mark.parametrize("room", [0, 10**6], ids=["packed", "unpacked"])
@pytest.mark.parametrize("how", ["reload", "reload and crash", "restart"])
def test_a_new_time_budget_reaches_every_open_run(how, room, monkeypatch):
    monkeypatch.setattr(packing, "UNPACKED_SPANS", room)
    simulation = Simulation(live=True)
    simulation.play(hanging())
    simulation.wait(1)
    if how == "restart":
        simulation.engine.context.settings = TIME_BUDGET
    else:
        simulation.engine.configure(TIME_BUDGET)
    if how != "reload":
        simulation.restart()
    assert actions(simulation.wait(60)) == ["notify", "kill"]
