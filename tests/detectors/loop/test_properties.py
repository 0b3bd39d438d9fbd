"""What holds for any run."""

import random
from collections.abc import Sequence
from copy import copy
from functools import cache

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from spanwatch.detectors.builtin.loop.detector import Loop
from spanwatch.detectors.finding import STRENGTH
from spanwatch.protocol.step import Step
from spanwatch.testing import Simulation, Trace
from tests.detectors.loop.making import MOVE, PAGE, SEARCH, Turn

CALLS: list[Turn] = [
    SEARCH,
    MOVE,
    ("read", "a", PAGE),
    ("read", "b", f"{PAGE}b"),
    ("get", "c", "short"),
    ("send", {}, "the field target is missing", True),
    ("send", 1, "503 Service Unavailable", True),
    ("job", {}, {"status": "running"}),
]
Turns = list[list[Turn]]
seeds = st.integers(0, 2**32)
quick = settings(phases=[Phase.generate])  # a smaller seed makes no simpler run


def some_turns(rng: random.Random) -> Turns:
    """Stretches that go round a few calls, with now and then something new."""
    turns: Turns = []
    for stretch in range(rng.randint(1, 3)):
        calls, width, news = rng.sample(CALLS, rng.randint(1, 3)), rng.choice([1, 1, 3]), rng.choice([0, 0, 0.15])
        for number in range(rng.randint(3, 20)):
            turns.append(rng.choices(calls, k=rng.randint(1, width)))
            if rng.random() < news:
                turns.append([("edit", f"{stretch} {number}", "ok")])
    return turns[:40]


def trace_of(turns: Turns) -> tuple[Trace, dict[str, int]]:
    """With each span's turn."""
    trace, places = Trace(), {}
    for number, calls in enumerate(turns):
        trace.model()
        for name, arguments, result, *failed in calls:
            trace.tool(name, arguments, result, failed=bool(failed))
        places |= {span.span_id: number for span in trace.spans[len(places) :]}
    return trace, places


@cache
def engine(**options: object) -> Simulation:
    """Making one takes longer than a run. It learns no habit, so no run tells on another."""
    return Simulation(Loop, habit_runs=10**6, **options)


def turn_of_each_action(turns: Turns, **options: object) -> dict[str, int]:
    trace, places = trace_of(turns)
    return {found.action: places[found.span_id] for found in engine(**options).play(trace)}


@settings(quick, max_examples=100)
@given(seeds, st.sampled_from([1, 5, 15]), st.sampled_from([4, 50]), st.sampled_from([0.01, 10]))
def test_a_hint_always_comes_a_turn_before_a_kill(seed: int, kill_at: int, steer_at: int, usd: float) -> None:
    turns = some_turns(random.Random(seed))
    found = turn_of_each_action(turns, kill_at=kill_at, steer_at=steer_at, max_waste_usd=usd)
    assert "kill" not in found or found["steer"] < found["kill"]


@settings(quick, max_examples=100)
@given(seeds, st.booleans())
def test_one_more_repeat_never_alerts_later(seed: int, as_a_turn: bool) -> None:
    """Later means after more of the turns that both runs have."""
    rng = random.Random(seed)
    turns = some_turns(rng)
    at = rng.randrange(len(turns))
    longer = [turns[at], turns[at]] if as_a_turn else [[*turns[at], turns[at][-1]]]
    before, after = turn_of_each_action(turns), turn_of_each_action([*turns[:at], *longer, *turns[at + 1 :]])
    for action in before.keys() - {"kill"}:
        assert after[action] - (as_a_turn and after[action] > at) <= before[action]


@settings(quick, max_examples=8)
@given(seeds)
def test_a_restart_or_a_reload_changes_no_finding(seed: int) -> None:
    rng = random.Random(seed)
    trace, _ = trace_of(some_turns(rng))
    calm, disturbed = Simulation(Loop, kill_at=8), Simulation(Loop, kill_at=8)
    calm.play(trace)
    for step in disturbed.steps(trace):
        disturbed.send(step)
        if rng.random() < 0.03:
            disturbed.restart()
        elif rng.random() < 0.03:
            disturbed.engine.configure(disturbed.engine.context.settings)
    assert disturbed.findings == calm.findings


def strongest(steps: Sequence[Step], seed: int | None = None, **options: object) -> str:
    """With a seed the steps come in one burst: shuffled, or partition by partition. The root never comes."""
    steps = [copy(step) for step in sorted(steps, key=lambda step: step.end) if step.parent_id]
    rng, simulation, trace_id = random.Random(seed), engine(**options), Trace().trace_id
    for step in steps:
        step.trace_id = trace_id
    if seed is not None:
        steps.sort(key=lambda _: rng.randrange(3) if seed % 2 else rng.random())
    simulation.now = max(simulation.now, *(step.end for step in steps))
    return max((found.action for found in simulation.send(*steps)), key=STRENGTH.get, default="")


@settings(quick, max_examples=25)
@given(seeds)
def test_the_order_of_arrival_changes_no_kill(seed: int) -> None:
    steps = engine().steps(trace_of(some_turns(random.Random(seed)))[0])
    assert (strongest(steps, seed) == "kill") == (strongest(steps) == "kill")
