import pytest

from spanwatch.common.errors import UserError
from spanwatch.detectors.builtin.budget.detector import Budget
from spanwatch.testing import Simulation, Trace, detect

DAY = {"period": "day", "per": "tenant", "tokens": 10_000}


def spend(calls, trace=None, **options):
    """Each call is 1,000 tokens and $0.0025."""
    trace = trace or Trace(**options)
    for _ in range(calls):
        trace.model(input_tokens=1000, output_tokens=0)
    return trace


def tenant(calls, name="acme"):
    return spend(calls, dimensions={"tenant": name})


def actions(findings):
    return [finding.action for finding in findings]


def killed(findings):
    return [finding.trace_id for finding in findings if finding.action == "kill"]


def test_nothing_happens_unless_a_budget_is_set():
    assert detect(Budget, spend(500).wait(500).end()) == []


@pytest.mark.parametrize("limit", [{"usd": 0.025}, {"tokens": 10_000}, {"steps": 10}, {"seconds": 10}])
def test_a_run_is_warned_and_then_killed_only_once_past_its_limit(limit):
    simulation, trace = Simulation(Budget, run=limit), Trace()
    assert simulation.play(spend(8, trace)) == []
    assert actions(simulation.play(spend(2, trace))) == ["notify"]
    assert actions(simulation.play(spend(3, trace))) == ["kill"]


def test_the_finding_gives_the_figures():
    finding = detect(Budget, spend(5), run={"usd": 0.01})[-1]
    assert finding.summary == "The run has used $0.0125 of a budget of $0.01."


def test_the_agent_may_tighten_a_budget_but_not_loosen_it():
    def allowed(steps):
        return spend(5, attributes={"spanwatch.budget.steps": steps})

    assert killed(detect(Budget, allowed(3)))
    assert not killed(detect(Budget, allowed(100)))
    assert killed(detect(Budget, allowed(100), run={"steps": 3}))


def test_an_agent_can_have_its_own_run_budget():
    small, large = spend(5), spend(5, agent="researcher")
    found = detect(Budget, small, large, run={"steps": 3}, agents={"researcher": {"steps": 100}})
    assert killed(found) == [small.trace_id]


def test_a_hung_run_is_killed_on_time():
    simulation = Simulation(Budget, run={"seconds": 60})
    simulation.play(spend(1))
    assert actions(simulation.wait(57)) == ["notify"]
    assert actions(simulation.wait(4)) == ["kill"]


def test_a_run_that_answered_is_not_killed_for_a_root_that_never_comes():
    simulation = Simulation(Budget, run={"seconds": 60})
    simulation.play(Trace().answer())
    assert simulation.wait(1000) == []


def test_a_call_that_two_instrumentors_report_counts_once():
    simulation = Simulation(Budget, run={"tokens": 1500})
    trace = Trace().model(attributes={"gen_ai.response.id": "one"}).wait(-1)
    inner, outer = simulation.steps(trace.model(attributes={"gen_ai.response.id": "one"}))
    inner.parent_id, inner.source = outer.span_id, "another instrumentor"
    assert simulation.send(inner, outer) + simulation.finish() == []


def test_a_budget_in_dollars_says_when_it_is_blind():
    trace = Trace().model("our-own-model").end()
    assert [finding.subject for finding in detect(Budget, trace, run={"usd": 1})] == ["unpriced"]
    assert detect(Budget, trace, run={"steps": 10}) == []


def test_a_budget_that_only_notifies_still_tells_the_overrun_from_the_warning():
    assert actions(detect(Budget, spend(12), run={"steps": 10}, action="notify")) == ["notify", "notify"]


def test_a_session_is_one_budget_over_its_runs():
    first, second, other, none = (
        spend(6, dimensions=dimensions).end()
        for dimensions in ({"session": "a"}, {"session": "a"}, {"session": "b"}, {})
    )
    found = detect(Budget, first, second, other, none, session={"steps": 10})
    assert [(f.action, f.trace_id) for f in found] == [("notify", second.trace_id), ("kill", second.trace_id)]


def test_a_run_whose_session_comes_only_with_its_root_is_charged_in_full():
    first = spend(10).end(attributes={"session.id": "a"})
    second = spend(1, dimensions={"session": "a"})
    assert killed(detect(Budget, first, second, session={"steps": 10})) == [second.trace_id]


def test_a_spent_budget_stops_runs_that_are_going_and_runs_that_start_later():
    simulation = Simulation(Budget, periods=[DAY])
    going, done, spender, later, other = tenant(1), tenant(1).end(), tenant(9), tenant(1), tenant(1, "other")
    simulation.play(going, done, spender, together=True)
    simulation.wait(10)
    simulation.restart()
    simulation.play(later, other)
    assert sorted(killed(simulation.findings)) == sorted(trace.trace_id for trace in (going, spender, later))


def test_a_period_warns_once_and_not_in_every_run():
    found = detect(Budget, *(tenant(1).end() for _ in range(10)), periods=[DAY])
    assert [(finding.scope, finding.action) for finding in found] == [("fleet", "notify")]
    assert found[0].summary == "The tenant acme has used 9,000 tokens of a budget of 10,000 tokens for the day."


@pytest.mark.parametrize(
    ("period", "timezone", "hours", "renewed"),
    [
        ("day", "UTC", 15, False),  # the simulation starts on 15 January at 08:00 UTC
        ("day", "UTC", 17, True),
        ("day", "Asia/Tokyo", 8, True),
        ("month", "UTC", 16 * 24, False),
        ("month", "UTC", 17 * 24, True),
    ],
)
def test_a_new_period_brings_a_new_budget(period, timezone, hours, renewed):
    simulation = Simulation(Budget, periods=[DAY | {"period": period}], timezone=timezone)
    simulation.play(tenant(11).end())
    simulation.wait(hours * 3600)
    assert bool(killed(simulation.play(tenant(1)))) != renewed


def test_two_budgets_on_one_account_charge_it_once():
    budgets = [DAY, DAY | {"only": ["small"], "tokens": 2000}]
    small, large = tenant(3, "small"), tenant(7)
    assert killed(detect(Budget, small.end(), large.end(), periods=budgets)) == [small.trace_id]


@pytest.mark.parametrize(("per", "kills"), [("", 1), ("agent", 0)])
def test_a_budget_for_all_runs_or_for_each_agent(per, kills):
    traces = spend(6, agent="one").end(), spend(6, agent="two").end()
    assert len(killed(detect(Budget, *traces, periods=[DAY | {"per": per}]))) == kills


def test_raising_a_spent_budget_lets_runs_go_again():
    simulation = Simulation(Budget, periods=[DAY])
    simulation.play(tenant(11).end())
    simulation.engine.configure(Simulation(Budget, periods=[DAY | {"tokens": 15_000}]).engine.context.settings)
    assert not killed(simulation.play(tenant(4).end()))
    assert killed(simulation.play(tenant(1)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"run": {}}, "needs usd, tokens, steps or seconds"),
        ({"run": {"usd": -1}}, "run.usd"),
        ({"periods": [{"period": "day", "usd": 1, "only": ["acme"]}]}, "`per`, which is not set"),
        ({"timezone": "Mars/Olympus"}, "timezone"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        Simulation(Budget, **settings)
