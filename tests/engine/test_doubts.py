"""A budget counts parallel calls in time, and never a call twice."""

import random

import pytest

from spanwatch.detectors.builtin.budget.detector import Budget
from spanwatch.engine.ledger import ledger as books
from spanwatch.engine.ledger.ledger import Ledger
from spanwatch.protocol.step import Step
from spanwatch.testing import Simulation
from tests.engine.test_totals import model, step


def kill_at(steps: list[Step], budget: int) -> int | None:
    """How many spans it takes to get a kill."""
    simulation = Simulation(Budget, run={"steps": budget})
    for sent, each in enumerate(steps, 1):
        each.arrival = 1.8e9
        if any(finding.action == "kill" for finding in simulation.send(each)):
            return sent
    return sent if any(finding.action == "kill" for finding in simulation.finish()) else None


def sub_agents(rng: random.Random, count: int, calls: int, *, kind="tool", sources=1, spread=0.0) -> list[Step]:
    """Their calls, which have no ids, in the order in which they end."""
    steps = []
    for agent in range(count):
        now = agent * rng.choice([0, 0.001])
        for call in range(calls):
            end = now + 1 + rng.uniform(-spread, spread)
            steps.append(step(f"{agent}.{call}", f"sub{agent}", kind, now, end, source=f"s{agent % sources}"))
            now = end + rng.choice([0, 1])
    return sorted(steps, key=lambda each: each.end)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "options", [{}, {"spread": 0.6}, {"kind": "model"}, {"sources": 2}, {"sources": 2, "spread": 0.5}]
)
def test_parallel_sub_agents_are_stopped_before_their_own_spans_come(seed, options):
    assert 10 < kill_at(sub_agents(random.Random(seed), 20, 3, **options), budget=10) <= 40


def test_sub_agents_with_one_call_each_count_once_their_spans_have_come():
    calls = sub_agents(random.Random(0), 20, 1)
    agents = [step(f"sub{number}", "root", "agent", 0, 2) for number in range(20)]
    assert kill_at(calls + agents, budget=19) == 40


def told_again(rng: random.Random, outer: Step, shape: str, source: str) -> list[Step]:
    """A second account of the call, from a machine whose clock is a little off."""
    start = outer.start - 1.8e9 + rng.uniform(-0.2, 0.2)
    end = start + (outer.end - outer.start) * rng.uniform(0.8, 1.1)
    name = outer.span_id + source
    parent = {"child": outer.span_id, "sibling": outer.parent_id, "elsewhere": "session"}.get(shape, f"{name} link")
    inner = step(f"{name} inner", parent, outer.kind, start, end, source=source)
    return [inner, step(parent, outer.span_id, "other", start, end)] if shape == "linked" else [inner]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("shape", "sources"),
    [
        *((shape, ["other"]) for shape in ("child", "linked", "link lost", "sibling", "elsewhere")),
        *((shape, ["s0"]) for shape in ("child", "linked", "link lost")),
        ("link lost", ["second", "third"]),
    ],
)
def test_a_run_on_its_budget_is_never_killed_for_calls_told_twice(seed, shape, sources):
    rng = random.Random(seed)
    count = rng.choice([1, 3, 20])
    calls = sub_agents(rng, count, 3, kind=rng.choice(["tool", "model"]))
    again = [each for call in calls for source in sources for each in told_again(rng, call, shape, source)]
    steps = calls + again + [step(f"sub{number}", "root", "agent", 0, 7) for number in range(count)]
    steps.sort(key=lambda each: each.end if seed % 2 else rng.random())
    assert kill_at(steps, budget=len(calls)) is None


def test_a_wrapper_without_usage_is_no_further_step_and_hides_no_tokens():
    steps = [step("outer", "root", "model", 0, 3), model("inner", "http", 1, 2, source="sdk")]
    assert kill_at(steps, budget=1) is None
    assert "kill" in [finding.action for finding in Simulation(Budget, run={"tokens": 1000}).send(*steps)]


@pytest.mark.parametrize("sources", [1, 2])
def test_among_many_simultaneous_sub_agents_a_step_weighs_few_calls_and_a_close_all(sources, monkeypatch):
    counted, count = [], books.count
    monkeypatch.setattr(books, "count", lambda *given: counted.append(count(*given)))
    ledger, agents, firm = Ledger(), 1000, []
    for agent in range(agents):
        start, tokens = agent / 10_000, (100 + agent, 20)
        call = model(str(agent), f"sub{agent}", start, start + 5, tokens, source=f"s{agent % sources}")
        ledger.add_call(call, lambda call: 1.0)
        firm.append(ledger.firm_totals().llm_calls)
    assert max(firm) < ledger.totals.llm_calls == agents
    assert agents < len(counted) < 2 * books.CALLS_AN_ANSWER * agents
    ledger.add_call(model("later", "root", 10, 11, (5000, 7)), lambda call: 1.0)
    ledger.close(lambda call: 1.0)
    assert ledger.firm_totals().llm_calls > firm[-1]
