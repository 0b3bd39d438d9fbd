"""Spring AI 1 puts a tool loop's sum so far on each of its model spans."""

import random
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from spanwatch.engine.engine import Engine
from spanwatch.engine.ledger.ledger import WINDOW
from spanwatch.history.views.timeline import timeline
from spanwatch.prices import Prices
from spanwatch.protocol.step import Step
from spanwatch.settings import Settings
from tests.engine.test_totals import TRACE, in_every_order, model, summaries

NAME = "claude-sonnet-4-5"  # which costs more above 200,000 tokens


def loop(parent: str, calls: list[tuple[int, int]], start: float = 0, summed: bool = True) -> list[Step]:
    stated = zip(*map(accumulate, zip(*calls, strict=True)), strict=True) if summed else calls
    steps = [
        model(f"{parent}-{start}-{n}", parent, start + n, start + n + 0.9, tokens, name=NAME, running_sum=True)
        for n, tokens in enumerate(stated)
    ]
    return [replace(step, finish="stop" if step is steps[-1] else "tool_calls") for step in steps]


def growing(rng: random.Random, length: int, most: int = 5000) -> list[tuple[int, int]]:
    return [(sent, rng.randint(1, 300)) for sent in accumulate(rng.randint(1, most) for _ in range(length))]


def price_of(calls: list[tuple[int, int]]) -> float:
    return sum(3 * sent + 15 * received for sent, received in calls) / 1e6


@settings(max_examples=40)
@given(st.integers().map(random.Random))
def test_in_any_order_the_totals_never_pass_the_truth_and_end_at_it(rng):
    loops = [growing(rng, rng.randint(1, 30)) for _ in range(3)]
    steps = [*loop("a", loops[0]), *loop("b", loops[1], 0.5), *loop("a", loops[2], 100)]
    calls = [call for one in loops for call in one]
    steps += rng.choices(steps, k=10)
    rng.shuffle(steps)
    engine = Engine(Settings())
    for step in steps:
        engine.take([replace(step, arrival=1.8e9)])
        run = engine.runs.open[TRACE]
        assert run.firm_totals().cost_usd <= price_of(calls) + 1e-9
        if rng.random() < 0.1:
            engine.runs.restore(TRACE, engine.runs.dump(TRACE))
        elif rng.random() < 0.1:
            run.pack()
    engine.runs.close_all()
    run = engine.runs.closed[TRACE]
    assert sorted((call.input_tokens, call.output_tokens) for call in run.calls()) == sorted(calls)
    assert run.totals.cost_usd == pytest.approx(price_of(calls))


def test_a_shuffled_loop_longer_than_the_window_is_exact():
    rng = random.Random(1)
    calls = growing(rng, 2 * WINDOW + 200, most=20)
    steps = [replace(step, arrival=1.8e9) for step in loop("a", calls)]
    rng.shuffle(steps)
    [run] = summaries([steps])
    assert (run.totals.input_tokens, run.totals.output_tokens) == tuple(map(sum, zip(*calls, strict=True)))


def test_a_lost_span_loses_no_tokens():
    calls = growing(random.Random(2), 8)
    for lost in range(7):
        [run] = summaries([[step for n, step in enumerate(loop("a", calls)) if n != lost]])
        assert run.totals.input_tokens == sum(sent for sent, _ in calls)


def test_an_empty_answer_is_still_part_of_its_loop():
    assert in_every_order(*loop("a", [(100, 10), (150, 10), (200, 0)]))["input_tokens"] == 450


def test_loops_side_by_side_under_one_parent_stay_apart():
    totals = in_every_order(*loop("a", [(100, 10), (150, 10), (200, 10)]), *loop("a", [(900, 30), (950, 30)], 0.5))
    assert (totals["input_tokens"], totals["output_tokens"]) == (2300, 90)


@pytest.mark.parametrize("calls", [[(1000, 20), (1100, 200)], [(1000, 20), (3000, 30), (3100, 25), (3200, 90)]])
def test_a_loop_that_is_run_by_hand_states_each_call(calls):
    assert in_every_order(*loop("a", calls, summed=False))["cost_usd"] == pytest.approx(price_of(calls))


def test_a_second_instrumentors_account_of_each_call_adds_nothing():
    calls = [(1000, 20), (1100, 30)]
    outer = loop("a", calls)
    inner = [model(f"in{n}", outer[n].span_id, n + 0.1, n + 0.8, calls[n], name=NAME, source="sdk") for n in range(2)]
    assert in_every_order(*outer, *inner)["cost_usd"] == pytest.approx(price_of(calls))


def test_a_runs_page_shows_each_calls_own_tokens():
    calls = growing(random.Random(3), 5)
    rows = timeline(loop("a", calls), None, Prices().cost, 0)
    assert [(row.input_tokens, row.output_tokens) for row in rows] == calls
