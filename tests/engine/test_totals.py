"""Each span once and each call once, whatever the order."""

import gzip
import itertools
import random
from collections import defaultdict
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict, replace

from spanwatch.detectors.run import Summary
from spanwatch.engine.engine import Engine
from spanwatch.engine.ledger.ledger import WINDOW
from spanwatch.engine.ledger.tally import total
from spanwatch.protocol.step import Step
from spanwatch.settings import Settings
from spanwatch.streams.replay import Replay
from tests.support.samples import DATA

TRACE = "ab" * 16


def step(span_id: str, parent: str, kind: str, start: float, end: float, **fields) -> Step:
    name = fields.pop("name", "gpt-4o" if kind == "model" else "search")
    start, end = 1.8e9 + start, 1.8e9 + end
    return Step(TRACE, span_id, parent, fields.pop("agent", "shop"), kind, name, start, end, end, **fields)


def model(span_id: str, parent: str, start: float, end: float, tokens=(1000, 50), **fields) -> Step:
    return step(span_id, parent, "model", start, end, input_tokens=tokens[0], output_tokens=tokens[1], **fields)


def summaries(batches) -> list[Summary]:
    copies = ([replace(each) for each in batch] for batch in batches)
    return [result for result in Replay(Settings()).run(copies) if isinstance(result, Summary)]


def facts(run: Summary) -> dict:
    assert asdict(total(run.calls)) == pytest.approx(asdict(run.totals))
    return asdict(run.totals) | {"agent": run.agent, "cost_usd": round(run.totals.cost_usd or -1, 9)}


def by_run(runs: list[Summary]) -> dict[str, dict]:
    assert len({run.trace_id + run.run_id for run in runs}) == len(runs)
    return {run.trace_id + run.run_id: facts(run) for run in runs}


def in_every_order(*steps: Step) -> dict:
    orders = enumerate(itertools.permutations(steps))
    first, *others = map(facts, summaries([replace(each, trace_id=str(n))] for n, order in orders for each in order))
    assert others == [first] * len(others)
    return first


@cache
def captured_traces() -> list[list[Step]]:
    intake, traces = Replay(Settings()).intake, defaultdict(list)
    for path in sorted((DATA / "captures").glob("*.pb.gz")):
        for each in intake.protobuf(gzip.decompress(path.read_bytes()), None).steps:
            traces[path.name, each.trace_id].append(each)
    return [steps for steps in traces.values() if any(each.kind == "model" for each in steps)]


@cache
def captured_totals() -> dict[str, dict]:
    return by_run(summaries(captured_traces()))


@settings(max_examples=20)
@given(st.integers().map(random.Random))
def test_shuffling_repeating_and_regrouping_real_traces_changes_no_total(rng):
    assert len(captured_traces()) > 100
    batches = []
    for steps in captured_traces():
        mixed = steps + rng.choices(steps, k=len(steps) // 2)
        rng.shuffle(mixed)
        cuts = [0, *sorted(rng.choices(range(len(mixed)), k=rng.choice([0, 3, len(mixed)]))), len(mixed)]
        batches += [mixed[start:end] for start, end in itertools.pairwise(cuts)]
    rng.shuffle(batches)
    assert by_run(summaries(batches)) == captured_totals()


def test_nested_spans_are_one_call_even_through_a_link():
    totals = in_every_order(
        model("outer", "root", 0, 3),
        step("http", "outer", "other", 0.5, 2.5),
        model("inner", "http", 1, 2, cached_input_tokens=900),
        step("root", "", "agent", 0, 4, input_tokens=1000, output_tokens=50),
    )
    assert (totals["llm_calls"], totals["input_tokens"], totals["cached_input_tokens"]) == (1, 1000, 900)
    assert totals["cost_usd"] == pytest.approx((100 * 2.5 + 900 * 1.25 + 50 * 10) / 1e6)


def test_a_wrapper_around_two_attempts_adds_nothing_to_them():
    totals = in_every_order(
        model("outer", "root", 0, 5, tokens=(2000, 100)), model("one", "outer", 1, 2), model("two", "outer", 3, 4)
    )
    assert (totals["llm_calls"], totals["input_tokens"]) == (2, 2000)


@pytest.mark.parametrize(
    ("second", "calls"),
    [
        (model("b", "root", 0.1, 0.9, call_id="r1", source="sdk"), 1),
        (model("b", "root", 0.1, 0.9, source="sdk"), 1),
        (model("b", "root", 2, 3, call_id="r1"), 2),  # a mock gives every response one id
        (model("b", "root", 0.1, 0.9, call_id="r2", source="sdk"), 2),
        (model("b", "root", 0.1, 0.9), 2),  # in parallel, from one instrumentor
    ],
)
def test_siblings_are_one_call_only_on_good_evidence(second, calls):
    assert in_every_order(model("a", "root", 0, 1, call_id="r1"), second)["llm_calls"] == calls


def test_a_model_below_a_tool_below_a_model_is_another_call():
    totals = in_every_order(model("a", "root", 0, 5), step("t", "a", "tool", 1, 4), model("b", "t", 2, 3))
    assert (totals["llm_calls"], totals["tool_calls"]) == (2, 1)


def test_a_tool_seen_by_an_mcp_client_too_is_one_call_but_the_tools_it_calls_are_others():
    totals = in_every_order(
        step("a", "root", "tool", 0, 5, name="mcp__shop__search"),
        step("b", "a", "tool", 1, 4, failed=True),
        step("c", "b", "tool", 2, 3, name="fetch"),
    )
    assert (totals["tool_calls"], totals["tool_errors"]) == (2, 1)


def test_usage_on_an_agent_counts_only_where_no_model_span_tells_of_it():
    totals = in_every_order(
        model("a", "root", 0, 1),
        step("remote", "root", "agent", 2, 3, input_tokens=70, output_tokens=7),
        step("root", "", "agent", 0, 4, input_tokens=1070, output_tokens=57),
    )
    assert (totals["llm_calls"], totals["input_tokens"]) == (1, 1070)


def test_parents_in_a_cycle_end():
    assert in_every_order(model("a", "b", 0, 1), model("b", "a", 0, 1), step("c", "c", "other", 0, 1))["llm_calls"] == 1
    assert in_every_order(model("a", "b", 0, 1), step("b", "c", "other", 0, 1), step("c", "b", "other", 0, 1))


def test_the_first_call_names_the_run_and_not_the_gateway_around_it():
    around = step("root", "", "agent", 0, 4, agent="gateway")
    assert in_every_order(around, model("a", "root", 1, 2), model("b", "root", 2, 3, agent="sub"))["agent"] == "shop"


def test_firm_totals_leave_out_what_may_prove_a_duplicate():
    engine = Engine(Settings())
    engine.take([model("inner", "http", 1, 2), model("outer", "root", 0, 3)])
    run = engine.runs.open[TRACE]
    assert (run.totals.input_tokens, run.firm_totals().input_tokens) == (2000, 1000)
    engine.take([step("http", "outer", "other", 0.5, 2.5)])
    assert (run.totals.input_tokens, run.firm_totals().input_tokens) == (1000, 1000)


def test_a_long_run_is_exact_and_its_state_bounded_though_all_of_it_comes_twice():
    steps = [
        each
        for n in range(5 * WINDOW)
        for each in (model(f"i{n}", f"o{n}", n, n + 0.5), model(f"o{n}", "root", n, n + 0.6))
    ]
    engine = Engine(Settings())
    engine.take(replace(each) for each in steps)
    saved = engine.runs.dump(TRACE)
    assert len(saved) < 500_000
    engine = Engine(Settings())
    engine.runs.restore(TRACE, saved)
    engine.take(replace(each, arrival=steps[-1].end) for each in steps)
    engine.runs.close_all()
    run = engine.runs.closed[TRACE].summary(with_calls=True)
    assert (facts(run)["llm_calls"], run.totals.input_tokens) == (5 * WINDOW, 5 * WINDOW * 1000)
