"""An agent's and a model's vital signs: what is found, what is named, and how it ends."""

import re
from math import exp, log
from random import Random

import pytest

from spanwatch.detectors import Detector, Finding
from spanwatch.detectors.builtin.vitals.detector import Vitals
from spanwatch.detectors.builtin.vitals.model import MODEL_SLOWING, MODEL_SPEED
from spanwatch.detectors.trends.monitor import Monitor
from spanwatch.testing import Trace, check_detector, detect
from tests.detectors.vitals.fleet import DAY, HOUR, Fleet


def settled(seed=1, runs=150, **facts):
    fleet = Fleet(seed)
    assert fleet.runs(runs, **{"prompt_version": "p12"} | facts) == []
    return fleet


def titles(findings):
    return [finding.title for finding in findings]


def test_a_release_that_doubles_the_cost_is_named_from_its_first_runs_and_its_rollback_ends_it():
    fleet = settled(every=200)
    [found] = fleet.runs(12, every=200, tokens=8400, prompt_version="p13")
    assert found.title == "Cost per run has doubled in shop"
    figures = re.fullmatch(
        r"\$(\S+) → \$(\S+) since prompt version p13 appeared at 16:20 UTC\. The prompt grew by (\S+) tokens\. "
        r"10 runs so far, about \$(\S+) more a day\.",
        found.summary,
    )
    before, after, tokens, daily = (float(figure.replace(",", "")) for figure in figures.groups())
    assert (before, after, tokens) == pytest.approx((0.0112, 0.0224, 4480), rel=0.2)
    assert daily == pytest.approx((after - before) * DAY / 200, rel=0.05)
    assert (found.detector, found.dimensions) == ("vitals", {"prompt_version": "p13"})
    chart = found.chart
    assert chart.changed_at == found.since
    assert all((chart.low <= value <= chart.high) == (time < found.since) for time, value in chart.points)
    [over] = fleet.runs(60, prompt_version="p12")
    assert over.title == "Back to normal: Cost per run in shop"
    assert re.fullmatch(r"During the incident it averaged \$0\.02\d+, against \$0\.01\d+ before\.", over.summary)


@pytest.mark.parametrize(
    ("worse", "title"),
    [
        ({"crashes": 0.3}, "Runs are crashing in shop"),
        ({"fails": 0.4}, "More runs end in failure in shop"),
        ({"blank": 0.3}, "Answers are coming back blank in shop"),
        ({"cut": 0.3}, "Output is being cut off in shop"),
        ({"calls": 3}, "Cost per run has tripled in shop"),
    ],
)
def test_a_canary_on_a_tenth_of_the_runs_is_caught(worse, title):
    fleet = settled()
    for _ in range(40):
        fleet.runs(9, prompt_version="p12")
        fleet.runs(1, prompt_version="p13", **worse)
    [found] = fleet.findings
    assert found.title == title
    assert re.search(r"since prompt version p13 appeared at .*, which has 1\d% of the traffic", found.summary)


@pytest.mark.parametrize("calls", [1, 3])
def test_without_a_price_it_speaks_of_tokens(calls):
    fleet = settled(model="home-made")
    [found] = fleet.runs(12, model="home-made", tokens=12_000 // calls, calls=calls, prompt_version="p13")
    assert found.title.startswith("Tokens per run have")
    assert ("A run takes 3 steps, up from 1." in found.summary) == (calls == 3)
    assert "$" not in found.summary


def test_a_dearer_model_is_a_release_too():
    found, *_ = settled(runs=250, model="gpt-4o-mini").runs(12, prompt_version="p12")
    assert "since model gpt-4o appeared" in found.summary
    assert "Each token costs more" in found.summary


@pytest.mark.parametrize("seed", range(5))
def test_harmless_releases_and_improvements_are_no_incidents(seed):
    fleet = settled(seed, crashes=0.02, fails=0.1)
    for version, tokens in enumerate([4200, 3900, 2000, 2100]):
        assert fleet.runs(60, crashes=0.02, fails=0.1, tokens=tokens, prompt_version=str(version)) == []


def test_a_release_is_compared_with_the_one_before_and_not_with_older_ones():
    fleet = settled(tokens=8000)
    assert fleet.runs(60, prompt_version="p13") == []
    assert titles(fleet.runs(20, tokens=8400, prompt_version="p14")) == ["Cost per run has doubled in shop"]


def test_every_run_crashing_names_the_error_and_mending_it_is_no_rise_in_cost():
    fleet = settled(crashes=0.01)
    [found] = fleet.runs(40, crashes=1, tokens=50, prompt_version="p12")
    assert "The error is KeyError. 6 of " in found.summary
    assert titles(fleet.runs(60, prompt_version="p13")) == ["Back to normal: Crashes in shop"]


def test_trouble_that_gets_much_worse_is_told_again():
    fleet = settled(runs=300)
    assert len(fleet.runs(200, crashes=0.15)) == 1
    assert [finding.subject for finding in fleet.runs(20, crashes=1)] == ["crashes (2)"]


@pytest.mark.parametrize(("dimension", "values"), [("model", ("gpt-4o", "gpt-4.1")), ("tenant", ("acme", "晨光"))])
def test_the_model_or_tenant_behind_a_rise_is_named(dimension, values):
    fleet, (good, bad) = Fleet(), values
    for blank in (0, 0.7):
        for _ in range(40):
            fleet.runs(3, **{dimension: good})
            fleet.runs(1, blank=blank, **{dimension: bad})
    [found] = fleet.findings
    assert f"mostly with {dimension} {bad}." in found.summary


def test_one_users_retries_are_no_rise_in_crashes():
    fleet = Fleet()
    fleet.runs(150, session=fleet.fresh("chat"))
    assert fleet.runs(12, crashes=1, session="retrying") == []
    assert len(fleet.runs(12, crashes=1, session=fleet.fresh("chat"))) == 1


def test_an_agent_with_one_lasting_session_is_still_watched():
    assert len(settled(session="worker").runs(12, crashes=1, session="worker")) == 1


def test_a_rise_in_cost_without_a_release_must_last_some_hours():
    fleet = settled(every=300)
    assert fleet.runs(100, tokens=10_000) + fleet.runs(100, every=300) == []
    [found] = fleet.runs(200, every=300, tokens=10_000)
    assert 3 * HOUR < found.time - found.since < 14 * HOUR


def test_a_rise_that_costs_cents_must_last_a_day():
    fleet = settled(every=300, model="gpt-4o-mini")
    [found] = fleet.runs(400, every=300, tokens=10_000, model="gpt-4o-mini")
    assert found.time - found.since >= DAY


def test_a_slow_drift_is_caught():
    fleet = Fleet()
    start = fleet.simulation.now + 2 * DAY
    found = fleet.runs(600, every=864, tokens=lambda: 4000 * 1.3 ** max((fleet.simulation.now - start) / DAY, 0))
    assert found[0].title.startswith("Cost per run has")


def test_a_change_that_lasts_a_week_is_the_new_normal():
    fleet = settled(every=HOUR)
    _, ending = fleet.runs(250, every=HOUR, tokens=8400, prompt_version="p13")
    assert (ending.title, ending.resolved) == ("The new normal: Cost per run in shop", True)
    assert "It has lasted a week" in ending.summary


def test_an_operator_can_accept_a_change_and_the_next_is_measured_from_it():
    fleet = settled()
    [found] = fleet.runs(20, tokens=8400, prompt_version="p13")
    [ending] = fleet.simulation.accept(found)
    assert fleet.runs(100, every=600, tokens=8400, prompt_version="p13") == []
    assert (ending.title, ending.resolved) == ("The new normal: Cost per run in shop", True)
    [again] = fleet.runs(12, tokens=17_000, prompt_version="p14")
    assert again.evidence["before"] == pytest.approx(found.evidence["after"], rel=0.2)


class Lavish(Detector):
    def on_step(self, run, step):
        return Finding("It used the dear model.", "record") if step.name == "gpt-4.1" else None


LOADED = 'load = ["tests.detectors.vitals.test_signs:Lavish"]'


def test_the_rate_of_a_custom_detectors_findings_is_a_sign():
    fleet = Fleet(config=LOADED)
    fleet.runs(100)
    assert titles(fleet.runs(10, model="gpt-4.1")) == ["More runs have a lavish finding in shop"]


def test_a_detector_that_has_just_been_loaded_is_no_rise():
    fleet = Fleet()
    fleet.runs(100, model="gpt-4.1")
    fleet.simulation.engine.configure(Fleet(config=LOADED).simulation.engine.context.settings)
    assert fleet.runs(100, model="gpt-4.1") == []


def test_a_detector_that_has_finished_learning_is_no_rise():
    def run(number):
        trace = Trace().turn("search", {"q": number}, "found")
        return (trace.answer() if number % 5 else trace).end()

    found = detect(None, *map(run, range(300)))
    assert {(finding.detector, finding.scope) for finding in found if finding.action != "record"} == {
        ("unfinished", "run")
    }


AGENTS = tuple("abcdef")


def test_a_slow_model_is_one_finding_for_all_of_its_agents():
    fleet = Fleet()
    fleet.runs(200, agent=fleet.any_of(*AGENTS))
    [found] = fleet.runs(60, agent=fleet.any_of(*AGENTS), pace=4)
    assert re.fullmatch(r"gpt-4o is slow: its time per output token has risen (3\.[6-9]|4\.[0-4])-fold", found.title)
    assert (found.agent, sorted(found.agents)) == ("", list(AGENTS))
    assert titles(fleet.runs(30, agent=fleet.any_of(*AGENTS))) == ["Back to normal: Time per output token of gpt-4o"]


def test_a_hiccup_of_a_busy_model_is_no_incident_until_it_lasts():
    monitor, chance = Monitor(), Random(1)

    def calls(count, slower):
        paces = [log(slower) + chance.gauss(0, 0.2) for _ in range(count)]
        samples = [[(MODEL_SPEED, pace, exp(pace)), (MODEL_SLOWING, pace, exp(pace))] for pace in paces]
        return [change for readings in samples for change in monitor.add(monitor.samples / 2, readings, {})]

    assert calls(100_000, 1) + calls(20, 4) + calls(500, 1) == []  # at two calls a second
    assert calls(60, 4)


def test_an_agent_whose_calls_always_take_long_does_not_make_its_model_slow():
    fleet = Fleet()
    fleet.runs(200)
    assert fleet.runs(200, agent="reader", pace=5) == []


def test_a_model_that_fails_one_agent_alone_is_that_agents_finding():
    fleet = Fleet(config="[detectors.tool_failure_rate]\nenabled = false")
    for chance in (0, 1):
        for _ in range(20):
            fleet.runs(4, agent=fleet.any_of(*AGENTS))
            fleet.runs(1, model_fails=chance)
    found = next(finding for finding in fleet.findings if finding.title == "Calls of gpt-4o are failing")
    assert (found.agent, found.tool) == ("shop", "gpt-4o")
    assert "The error is RateLimitError." in found.summary


@pytest.mark.parametrize("seed", range(2))
def test_restarts_change_no_finding(seed):
    def found(restarts):
        fleet = Fleet(seed, live=True)
        for facts in ({}, {"tokens": 9000, "agent_version": "2"}, {"crashes": 0.5, "pace": 4}, {"agent_version": "3"}):
            for _ in range(8):
                fleet.runs(9, tenant=fleet.any_of("a", "b"), session=fleet.fresh("chat"), tool_fails=0.05, **facts)
                if restarts:
                    fleet.simulation.restart()
        return [(finding.id, finding.summary, finding.chart) for finding in fleet.findings]

    assert len(calm := found(False)) >= 4
    assert found(True) == calm


def test_it_is_repeatable_restorable_and_bounded():
    check_detector(Vitals, *(Trace().answer().end(failed=number > 30) for number in range(50)))
