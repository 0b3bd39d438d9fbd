from itertools import permutations

import pytest

from spanwatch.detectors.builtin.empty_result import EmptyResult
from spanwatch.detectors.purposes import purpose_by_name
from spanwatch.testing import Simulation, Trace, detect


def actions(*traces, **settings):
    return [finding.action for finding in detect(EmptyResult, *traces, **settings)]


def one_call(tool, result):
    return Trace().turn(tool, {"q": "a"}, result).answer().end()


@pytest.mark.parametrize("nothing", ["", [], {}, "null", {"results": []}])
def test_an_answer_from_nothing_notifies(nothing):
    trace = one_call("search_docs", nothing)
    _, finding = detect(EmptyResult, trace)
    assert (finding.action, finding.tool, finding.span_ids) == ("notify", "search_docs", [trace.spans[1].span_id])


@pytest.mark.parametrize("something", [0, ["a"], None], ids=["zero", "a hit", "content not captured"])
def test_an_answer_from_something_is_quiet(something):
    assert actions(one_call("search_docs", something)) == []


def test_a_search_that_is_made_good_is_only_recorded_in_any_order_of_arrival():
    trace = Trace().tool("search", {"q": "refnd"}, []).tool("search", {"q": "refund"}, ["30 days"]).answer().end()
    for order in permutations(range(4)):
        simulation = Simulation(EmptyResult)
        steps = simulation.steps(trace)
        simulation.send(*(steps[number] for number in order))
        simulation.wait(10)
        assert [finding.action for finding in simulation.findings] == ["record"]


def test_a_failure_is_no_evidence_either():
    trace = Trace().turn("search", {}, []).turn("fetch", {}, "timeout", failed=True).answer().end()
    assert actions(trace) == ["record", "notify"]


def test_a_run_that_gave_no_answer_is_only_recorded():
    assert actions(Trace().turn("search", {}, []).end()) == ["record"]
    assert actions(Trace().turn("search", {}, []).model().end()) == ["record"]
    assert actions(Trace().turn("search", {}, []).answer().end(failed=True)) == ["record"]


def test_an_action_that_returns_nothing_is_only_recorded():
    assert actions(one_call("send_email", "")) == ["record"]


@pytest.mark.parametrize(
    ("name", "purpose"),
    [
        ("add_to_list", "action"),
        ("getPost", "lookup"),
        ("mcp__slack__postMessage", "action"),
        ("run_query", "lookup"),
        ("Bash", "action"),
        ("address_book", "unknown"),
        ("注文", "unknown"),
        ("查询订单", "lookup"),
    ],
)
def test_purpose_by_name(name, purpose):
    assert purpose_by_name(name) == purpose


def test_settings_overrule_names():
    assert actions(one_call("get_ready", ""), actions=["get_ready"]) == ["record"]
    assert actions(one_call("bash", ""), lookups=["bash"]) == ["record", "notify"]


def notifies(simulation, trace):
    found = simulation.play(trace) + simulation.wait(10)
    return any(finding.action == "notify" and finding.scope == "run" for finding in found)


def test_an_index_that_goes_empty_is_not_learned_as_normal_within_hours():
    simulation = Simulation(EmptyResult)
    simulation.play(*(one_call("search", ["hit"]) for _ in range(25)))
    for _ in range(100):
        assert notifies(simulation, one_call("search", []))
        simulation.wait(300)


def test_a_tool_that_has_been_empty_for_days_is_learned_and_later_unlearned():
    simulation = Simulation(EmptyResult)

    def days(count, result):
        for _ in range(24 * count):
            simulation.play(one_call("search", result))
            simulation.wait(3600)
        return notifies(simulation, one_call("search", []))

    assert [days(1, ["hit"]), days(3, []), days(5, ["hit"])] == [True, False, True]


def test_a_rise_in_empty_results_notifies_once_and_resolves():
    simulation = Simulation(EmptyResult)

    def fleet_findings(runs, empty_every):
        found = simulation.play(*(one_call("search", ["hit"] if n % empty_every else []) for n in range(runs)))
        return [finding for finding in found if finding.scope == "fleet"]

    assert fleet_findings(200, empty_every=10) == []
    [rise] = fleet_findings(30, empty_every=1)
    assert (rise.action, rise.tool) == ("notify", "search")
    assert [finding.resolved for finding in fleet_findings(100, empty_every=10)] == [True]
