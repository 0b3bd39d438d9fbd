"""Silence and floods, and what is kept of sessions and tenants."""

import pytest

from spanwatch.control.records import Erasure, digest
from spanwatch.detectors.trends.samples import key_of
from tests.detectors.vitals.fleet import DAY, HOUR, Fleet

EVERY = 120.0
DAILY = int(DAY / EVERY)


def steady(**options):
    fleet = Fleet(**options)
    assert fleet.runs(DAILY + 100, EVERY) == []
    return fleet


def test_a_steady_agents_silence_is_told_once_and_its_return_ends_it():
    fleet = steady()
    assert fleet.wait(600) == []
    [found] = fleet.wait(6 * HOUR)
    assert found.title == "shop has gone silent"
    assert "runs an hour → none since 11:18 UTC" in found.summary
    assert found.time - found.chart.changed_at < HOUR
    assert [(each.title, each.resolved) for each in fleet.runs(1)] == [("Back to normal: Runs of shop", True)]


def test_a_silence_of_a_week_is_the_new_normal():
    assert [each.title for each in steady().wait(10 * DAY)] == ["shop has gone silent", "The new normal: Runs of shop"]


def test_someone_who_tries_an_agent_for_an_afternoon_hears_nothing():
    fleet = Fleet()
    assert fleet.runs(400) + fleet.wait(3 * DAY) == []


def test_the_night_is_no_silence_but_a_working_hour_is():
    fleet = Fleet()
    for _ in range(3):
        assert fleet.runs(DAILY // 3, EVERY) + fleet.wait(16 * HOUR) == []
    assert len(fleet.runs(DAILY // 8, EVERY) + fleet.wait(2 * HOUR)) == 1


def test_gaps_that_come_as_a_matter_of_course_are_learned():
    fleet = Fleet()
    for _ in range(8):
        assert fleet.runs(120, EVERY) + fleet.wait(1.25 * HOUR) == []


def test_our_own_outage_is_not_the_agents_silence():
    fleet = steady(live=True)
    fleet.simulation.restart(outage=5 * HOUR)
    assert fleet.wait(300) + fleet.runs(60, EVERY) == []
    assert len(fleet.wait(2 * HOUR)) == 1


def with_tenants(**options):
    fleet = Fleet(**options)
    fleet.ordinary = {"tenant": fleet.any_of(*"abcdef"), "session": fleet.fresh("chat")}
    assert fleet.runs(200, EVERY, **fleet.ordinary) == []
    return fleet


@pytest.mark.parametrize("dimension", ["tenant", "session"])
def test_a_flood_names_its_sender_and_says_nothing_of_the_agent(dimension):
    fleet = with_tenants()
    sender = fleet.ordinary | {"tenant": "acme"} | ({"session": "ticket-7"} if dimension == "session" else {})
    assert fleet.runs(60, 10, **sender) + fleet.runs(100, EVERY, **fleet.ordinary) == []
    [found] = fleet.runs(140, 10, **sender)
    assert found.title == f"One {dimension} is flooding shop with runs"
    assert f"from {'session ticket-7 of ' * (dimension == 'session')}tenant acme." in found.summary
    assert fleet.runs(50, 10, crashes=1, **sender) == []
    assert [each.title for each in fleet.wait(2 * HOUR)] == ["Back to normal: Traffic of shop"]


def test_a_nightly_batch_is_a_flood_only_twice():
    fleet = with_tenants()
    for _ in range(4):
        fleet.runs(150, 10, **fleet.ordinary | {"tenant": "batch"})
        fleet.runs(100, DAY / 100, **fleet.ordinary)
    assert [each.resolved for each in fleet.findings] == [False, True, False, True]


def test_more_traffic_from_everyone_is_no_flood():
    fleet = with_tenants()
    assert fleet.runs(800, 3, **fleet.ordinary) == []
    alone = Fleet()
    assert alone.runs(200, EVERY, tenant="only") + alone.runs(400, 3, tenant="only") == []


def saved(fleet):
    fleets = fleet.simulation.engine.fleets
    return b"".join(fleets.dump(key) for key in fleets.keys() if key[0].endswith("vitals"))  # noqa: SIM118


@pytest.mark.parametrize(("dimension", "value"), [("user", "ada-l"), ("session", "ticket-7"), ("tenant", "acme")])
def test_erasure_reaches_a_flood(dimension, value):
    fleet, names = with_tenants(live=True), {"user": "ada-l", "session": "ticket-7", "tenant": "acme"}
    [found] = fleet.runs(140, 10, **names)
    assert digest(dimension, value)[:32] in found.whose
    traces = [value.encode(), key_of(dimension, value).to_bytes(4, "big")]
    assert traces[0] in saved(fleet)
    fleet.simulation.engine.hear(Erasure("e", dimension, digest(dimension, value), "dpo", fleet.simulation.now))
    assert not any(trace in saved(fleet) for trace in [*traces, *(name.encode() for name in names.values())])
    assert [each.resolved for each in fleet.wait(600)] == [True]


def test_state_does_not_grow_with_tenants_sessions_versions_or_agents():
    fleet = Fleet(config="[limits]\nnames = 200")
    crowd = {name: fleet.fresh(name) for name in ("tenant", "session", "agent_version", "prompt_version")}
    sizes = []
    for _ in range(2):
        fleet.runs(1000, crashes=0.1, **crowd)
        fleet.runs(600, agent=fleet.fresh("agent"))
        sizes.append(len(saved(fleet)))
    assert sizes[1] < 1.1 * sizes[0]
