import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwatch.detectors.builtin.tool_failure_rate import ToolFailureRate
from spanwatch.testing import Simulation, Trace, detect


def calls(runs, fail_every=None, tool="get_order", **options):
    failures = [bool(fail_every) and number % fail_every == 0 for number in range(runs)]
    return [Trace(**options).tool(tool, {}, "result", failed=failed).end() for failed in failures]


def healthy():
    simulation = Simulation(ToolFailureRate)
    assert simulation.play(*calls(300, fail_every=50)) == []
    return simulation


def test_a_rise_notifies_once_and_resolves():
    simulation = healthy()
    [rise] = simulation.play(*calls(25, fail_every=3))
    assert (rise.action, rise.scope, rise.tool) == ("notify", "fleet", "get_order")
    assert rise.title == "get_order is failing in test-agent"
    assert rise.summary == "2% → 37.5% of calls since 08:02 UTC. 6 of 16 calls so far."
    assert simulation.play(*calls(300, fail_every=3)) == []
    [end] = simulation.play(*calls(60))
    assert (end.resolved, end.subject) == (True, rise.subject)


def test_a_second_outage_is_a_new_episode_found_as_soon():
    simulation = healthy()
    found = simulation.play(*calls(200, fail_every=1), *calls(60), *calls(25, fail_every=3))
    assert [finding.resolved for finding in found] == [False, True, False]
    assert found[0].id != found[2].id


def test_an_outage_that_ended_unseen_does_not_make_the_next_failure_an_alert():
    simulation = healthy()
    simulation.play(*calls(20, fail_every=1))
    assert [finding.resolved for finding in simulation.wait(25 * 3600)] == [True]
    assert simulation.play(*calls(10, fail_every=10)) == []


def test_a_tool_that_always_failed_often_is_quiet_until_its_ceiling():
    assert detect(ToolFailureRate, *calls(400, fail_every=4)) == []
    [finding] = detect(ToolFailureRate, *calls(400, fail_every=4), ceiling=0.1)
    assert "above its ceiling of 10%" in finding.summary


def test_a_tool_that_is_down_from_the_start_notifies():
    assert len(detect(ToolFailureRate, *calls(12, fail_every=1))) == 1


@pytest.mark.parametrize("fail_every", [3, 1])
def test_a_rise_that_lasts_a_week_becomes_the_norm(fail_every):
    simulation = healthy()
    for _ in range(20):
        simulation.play(*calls(30, fail_every))
        simulation.wait(12 * 3600)
    assert [finding.title for finding in simulation.findings] == [
        "get_order is failing in test-agent",
        "The new normal: Failures of get_order in test-agent",
    ]


def fixing(passes, **options):
    trace = Trace(**options).tool("run_tests", {}, "2 failed", failed=True)
    return trace.tool("run_tests", {}, "result", failed=not passes).end()


def test_a_failure_that_its_run_gets_past_does_not_count_towards_the_ceiling():
    assert detect(ToolFailureRate, *(fixing(passes=number % 5 > 1) for number in range(80))) == []
    assert detect(ToolFailureRate, *(fixing(False, dimensions={"outcome": "success"}) for _ in range(30))) == []
    assert len(detect(ToolFailureRate, *(fixing(passes=False) for _ in range(30)))) == 1


def test_a_release_that_breaks_a_tool_is_named_and_an_outage_after_a_release_is_not_blamed_on_it():
    def after(*traces):
        old = calls(300, fail_every=50, dimensions={"agent_version": "1"})
        return [finding.dimensions for finding in detect(ToolFailureRate, *old, *traces)]

    new = {"dimensions": {"agent_version": "2"}}
    assert after(*calls(20, fail_every=2, **new)) == [{"agent_version": "2"}]
    assert after(*calls(40, **new), *calls(20, fail_every=1, **new)) == [{}]


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.booleans(), min_size=20, max_size=100))
def test_one_run_is_never_an_outage(failures):
    trace = Trace()
    for failed in failures:
        trace.tool("get_order", {}, "result", failed=failed)
    assert healthy().play(trace.end()) == []


def test_failures_that_cluster_inside_runs_are_no_outage():
    rng, traces = random.Random(1), []
    for _ in range(400):
        trace, hard = Trace(), rng.random() < 0.15
        for _ in range(8):
            trace.tool("bash", {}, "result", failed=hard and rng.random() < 0.6)
        traces.append(trace.end())
    assert detect(ToolFailureRate, *traces) == []


@pytest.mark.parametrize("other", [{"tool": "send_email"}, {"agent": "other-agent"}])
def test_each_tool_and_agent_has_its_own_rate(other):
    mixed = [trace for pair in zip(calls(200), calls(200, fail_every=3, **other), strict=True) for trace in pair]
    assert healthy().play(*mixed) == []


def test_models_are_watched_too():
    [finding] = detect(ToolFailureRate, *(Trace().model(failed=number >= 100).end() for number in range(110)))
    assert finding.tool == "gpt-4o"


def test_calls_that_a_kill_ended_are_no_failures():
    assert healthy().play(*calls(30, fail_every=1, attributes={"spanwatch.killed": True})) == []
