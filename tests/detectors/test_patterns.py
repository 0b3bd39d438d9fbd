"""Settings that name agents, tools and scores take patterns."""

from spanwatch.detectors.builtin.budget.detector import Budget
from spanwatch.detectors.builtin.empty_result import EmptyResult
from spanwatch.detectors.builtin.quality import Quality
from spanwatch.intake.otlp import Intake
from spanwatch.spans.mapping import Mapping
from spanwatch.testing import Trace, detect
from tests.alerts.bench import Bench


def test_the_most_exact_name_gives_an_agent_its_run_budget():
    traces = [Trace(agent).model().model().model() for agent in ("shop", "lab-1", "lab-big-1", "lab-big-2")]
    agents = {"lab-*": {"steps": 2}, "lab-big-*": {"steps": 100}, "lab-big-2": {"steps": 2}}
    assert [one.agent for one in detect(Budget, *traces, agents=agents) if one.action == "kill"] == [
        "lab-1",
        "lab-big-2",
    ]


def test_bounds_of_scores():
    traces = [Trace().answer().score(name, 0.4).end() for name in ("judge_tone", "pii_rate", "other")]
    found = detect(Quality, *traces, floors={"judge_*": 0.7}, ceilings={"*_rate": 0})
    assert [one.subject for one in found] == ["judge_tone", "pii_rate"]


def test_tools_that_look_things_up():
    def notifies(**settings):
        trace = Trace().turn("crm_run", {}, []).answer().end()
        return any(one.action == "notify" for one in detect(EmptyResult, trace, **settings))

    assert (notifies(lookups=["crm_*"]), notifies(actions=["crm_*"])) == (True, False)


def test_tools_that_hand_over_the_answer():
    intake = Intake(Mapping(final_tools="submit_*"))
    steps = intake.protobuf(Trace().tool("submit_report").tool("search").protobuf(), None).steps
    assert [step.final for step in steps] == [True, False]


def test_expected_agents():
    bench = Bench(expected_agents={"shop-*": 300, "mail-*": 300})
    for _ in range(10):
        bench.alerts.heard(["mail-7"], bench.now)
        bench.wait(60, step=10)
    assert [message.agent for message in bench.messages] == ["shop-*"]
