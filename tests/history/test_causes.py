"""Tokens are charged to what put them in the context."""

import dataclasses
import json
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from spanwatch.control.erasures import Erasures
from spanwatch.history.store import runs
from spanwatch.history.views import costs
from spanwatch.history.views.advice import advice
from spanwatch.history.views.growth import MOST_COLUMNS, growth
from spanwatch.history.views.query import CostQuery, Window
from spanwatch.testing import Trace
from tests.history.making import NOW, erasure, replayed

CLAUDE = "claude-sonnet-4-20250514"  # $3 and $15 a million; $0.30 from the cache, and $3.75 to it


def start(**options) -> Trace:
    return Trace("shop", start=NOW - 20_000, **options)


def ask(trace: Trace, sent: int, received: int = 0, read: int = 0, written: int = 0, model=CLAUDE, **options) -> Trace:
    cache = {"gen_ai.usage.cache_read.input_tokens": read, "gen_ai.usage.cache_creation.input_tokens": written}
    attributes = cache | options.pop("attributes", {})
    return trace.model(model, input_tokens=sent, output_tokens=received, attributes=attributes, **options)


def text(tokens: int) -> str:
    return "word" * tokens


def reparent(trace: Trace, spans: slice, parent: str) -> None:
    trace.spans[spans] = [dataclasses.replace(span, parent_id=parent) for span in trace.spans[spans]]


def breakdown(history, by="cause", **query):
    with history.read() as db:
        return costs.breakdown(db, CostQuery(by=by, since="all", **query))


@pytest.fixture
def charged(new_history):
    def by_cause(trace: Trace, column: str = "input_tokens"):
        history = new_history()
        history.write(summaries=replayed(trace.end()))
        return {row.name: getattr(row, column) for row in breakdown(history).rows if getattr(row, column)}

    return by_cause


@pytest.mark.parametrize("by", ["tool", "cause"])
@pytest.mark.parametrize("sized", [True, False])
def test_one_large_result_is_charged_for_most_of_its_run(new_history, by, sized):
    trace = ask(start(), 1000, 50).tool("fetch_page", 0, text(20_000) if sized else None)
    for number in range(20):
        ask(trace, 21_050 + 60 * number, 50).tool("note", number, text(10) if sized else None)
    history = new_history()
    history.write(summaries=replayed(ask(trace, 22_250, 50).end()))
    first = breakdown(history, by).rows[0]
    assert (first.name, first.input_tokens, first.calls) == ("fetch_page", 21 * 20_000, 1)
    assert first.share > 0.85


def test_each_cause_is_charged_in_every_call_that_reads_it(charged):
    trace = ask(start(), 1000, 100).tool("search", 1, text(400))
    ask(ask(trace, 1500, 30), 1600, 10)
    assert charged(trace) == {"(fixed prompt)": 3000, "search": 800, "(earlier output)": 230, "(user)": 70}


def test_old_tokens_get_the_cached_price_and_new_ones_pay_for_the_write(charged):
    trace = ask(start(), 2000, written=2000).tool("search", 1, text(1000))
    ask(ask(trace, 3000, read=2000, written=1000), 3000, 100, read=3000)
    millionths = {name: usd * 1e6 for name, usd in charged(trace, "cost_usd").items()}
    expected = {"(fixed prompt)": 2000 * (3.75 + 0.6), "search": 1000 * (3.75 + 0.3), "(new output)": 1500}
    assert millionths == pytest.approx(expected)


def test_parallel_results_share_by_size_and_unknown_ones_take_what_is_left(charged):
    trace = ask(start(), 1000).tool("big", 1, text(3000)).tool("small", 1, text(1000)).tool("unknown")
    expected = {"(fixed prompt)": 2000, "big": 3000, "small": 1000, "unknown": 2000}
    assert charged(ask(trace, 7000)) == pytest.approx(expected, abs=10)


def test_reasoning_that_is_not_sent_again_does_not_hide_a_result(charged):
    trace = ask(ask(start(), 1000, 9000).tool("search", 1, text(3000)), 4000)
    assert charged(trace)["search"] >= 2000


def test_documents_fetched_before_the_first_call_are_not_the_fixed_prompt(charged):
    trace = ask(start().tool("find", 1, text(5000)), 6000)
    assert charged(trace) == {"find": 5000, "(fixed prompt)": 1000}


def test_a_retrieval_inside_a_tool_is_that_tools_result(charged):
    trace = ask(start(), 1000).tool("search", 1, text(500), seconds=2).wait(-1.5)
    ask(trace.span("index", {"gen_ai.operation.name": "retrieval"}).wait(1), 4000)
    assert charged(trace) == {"search": 3000, "(fixed prompt)": 2000}


def test_a_call_that_only_a_prompt_tells_of_is_charged(charged):
    results = {"search": text(3000), "note": text(1000)}
    messages = [
        {"role": "assistant", "parts": [{"type": "tool_call", "id": n, "name": n, "arguments": {}} for n in results]},
        *(
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": n, "response": results[n]}]}
            for n in results
        ),
    ]
    trace = ask(ask(start(), 1000), 5000, attributes={"gen_ai.input.messages": json.dumps(messages)})
    assert charged(trace) == pytest.approx({"search": 3000, "note": 1000, "(fixed prompt)": 2000}, abs=10)


def test_compaction_ends_the_charge_and_trimming_lowers_it(charged):
    def falling_to(size):
        return charged(ask(ask(ask(ask(start(), 1000).tool("fetch", 1, text(20_000)), 21_000), size), size))

    assert falling_to(3000) == {"fetch": 20_000, "(fixed prompt)": 4000, "(compacted history)": 4000}
    assert falling_to(16_000) == {"fetch": 50_000, "(fixed prompt)": 4000}


@pytest.mark.parametrize("told_by", ["parent", "name", "a parent each", "nothing"])
def test_a_sub_agent_has_a_context_of_its_own(charged, told_by):
    trace = ask(ask(start(), 5000).tool("fetch", 1, text(10_000)), 15_000)
    trace.tool("delegate", 1, text(100), seconds=5).wait(-4.5)
    first = len(trace.spans)
    named = {"gen_ai.agent.name": "helper"} if told_by == "name" else {}
    ask(ask(trace, 2000, attributes=named).tool("grep", 1, text(1000), attributes=named), 3000, attributes=named)
    if told_by == "parent":
        reparent(trace, slice(first, None), trace.spans[first - 1].span_id)
    ask(trace.wait(3), 15_100)
    if told_by == "a parent each":
        for at in range(len(trace.spans)):
            reparent(trace, slice(at, at + 1), f"{at + 1:016x}")
    assert charged(trace) == {"fetch": 20_000, "(fixed prompt)": 19_000, "grep": 1000, "delegate": 100}


def test_sub_agents_that_run_side_by_side_keep_their_own_results(charged):
    trace = start()
    for number, (tool, size) in enumerate([("left", 1000), ("right", 1200)]):
        first, trace.elapsed = len(trace.spans), 0.1 * number
        for turn in range(3):
            ask(trace, 2000 + turn * size, attributes={"gen_ai.response.id": f"{tool}{turn}"}).tool(tool, turn)
        reparent(trace, slice(first, None), f"{number + 1:016x}")
    assert charged(trace) == {"(fixed prompt)": 12_000, "left": 3000, "right": 3600}


def test_a_small_call_to_another_model_does_not_start_the_main_context(charged):
    trace = ask(ask(ask(start(), 300, 10, model="gpt-4o-mini"), 9000), 9000)
    assert charged(trace) == {"(fixed prompt)": 18_300}


def test_a_handoff_carries_the_context_on(charged):
    trace = ask(ask(start(), 1000).tool("fetch", 1, text(5000)), 6000)
    reparent(ask(ask(trace, 6000), 6000), slice(3, None), f"{1:016x}")
    assert charged(trace) == {"fetch": 15_000, "(fixed prompt)": 4000}


def test_the_summed_calls_of_a_very_long_run_are_shared_out_by_size():
    trace, sent, true = start(), 1000, {"big": 0, "small": 0}
    for number in range(1600):
        tool, size = ("big", 90) if number % 2 else ("small", 10)
        ask(trace, sent, 20).tool(tool, number, text(size))
        sent += 20 + size
        true[tool] += size * (1599 - number)
    [run] = replayed(trace.end())
    assert any(call.count > 1 for call in run.calls)
    drawn = growth(run)
    assert {cause.name: cause.input_tokens for cause in drawn.causes if cause.is_tool} == pytest.approx(true, rel=0.05)
    assert len(drawn.columns) <= MOST_COLUMNS
    assert (drawn.columns[-1].call, sum(drawn.columns[-1].tokens)) == (1600, pytest.approx(sent - 110, abs=2))


def test_an_erased_run_keeps_no_fingerprint_of_its_content():
    [run] = replayed(start().turn("search", "a", "x").turn("search", "b", "y").turn("search", "a", "x").end())
    assert [call.fingerprint for call in runs.nameless(run, Erasures()).calls] == [0, 1, 0, 2, 0, 1]


def test_a_run_from_before_causes_has_a_row_of_its_own(new_history):
    [run], history = replayed(ask(ask(start(), 1000).tool("search", 1, "x"), 2000).end(failed=True)), new_history()
    history.write(summaries=[replace(run, price_ratios=None)])
    assert {row.name: row.input_tokens for row in breakdown(history).rows} == {"search": 0, "(cause unknown)": 3000}
    history.write(summaries=[replace(run, revision=run.revision + 2)])
    assert "(cause unknown)" not in [row.name for row in breakdown(history).rows]


def anything(rng: random.Random) -> Trace:
    trace, sent = start(seed=rng.random(), dimensions={"user": rng.choice("xy")}), rng.randrange(3000)
    for _ in range(rng.randrange(30)):
        sent = rng.choice([sent + rng.randrange(9000), sent, rng.randrange(sent + 1)])
        read, choice = rng.choice([0, sent, rng.randrange(sent + 1)]), rng.random()
        if choice < 0.45:
            model = rng.choice([CLAUDE, CLAUDE, "gpt-4o", "in-house"])
            ask(trace, sent, rng.randrange(900), read, rng.choice([0, sent - read]), model)
        elif choice < 0.85:
            trace.tool(rng.choice("abc"), rng.randrange(2), rng.choice([None, "", text(3000)]))
        elif choice < 0.9:
            trace.model(input_tokens=None, output_tokens=rng.choice([None, 5]), failed=rng.random() < 0.5)
        else:
            kind = rng.choice(["embeddings", "retrieval", "invoke_agent"])
            usage = {"gen_ai.request.model": "text-embedding-3-small", "gen_ai.usage.input_tokens": 70}
            trace.span(kind, {"gen_ai.operation.name": kind} | usage)
        reparent(trace, slice(-1, None), rng.choice([trace.root_id, f"{rng.randint(1, 4):016x}"]))
        trace.wait(rng.choice([0, 0, -0.4, 400]))
    return trace.end(failed=rng.random() < 0.3)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 2**32))
def test_every_table_adds_up_however_runs_are_reopened_repeated_or_erased(new_history, seed):
    rng = random.Random(seed)
    traces = [anything(rng) for _ in range(4)]
    finals = [replace(run, price_ratios=None) if rng.random() < 0.2 else run for run in replayed(*traces)]
    arrivals = {run.trace_id: run.first_arrival for run in finals}
    for trace in traces:
        del trace.spans[rng.randrange(len(trace.spans))]
    drafts = [
        replace(run, price_ratios=rng.choice([None, run.price_ratios]), first_arrival=arrivals[run.trace_id])
        for run in replayed(*traces)
    ]
    clean, messy = new_history(), new_history()
    clean.write(summaries=finals)
    messy.write(summaries=drafts)
    messy.write(summaries=[replace(run, status="open", revision=run.revision + 1, calls=[]) for run in drafts])
    messy.write(summaries=finals)
    messy.write(summaries=finals, records=[erasure("user", "x")])
    for by in ("cause", "tool", "model", "step", "agent"):
        for column in ("cost_usd", "input_tokens", "cached_input_tokens", "output_tokens"):
            whole = sum(getattr(run.totals, column) or 0 for run in finals)
            for limit in (2, 50):
                cells = [getattr(row, column) or 0 for row in breakdown(messy, by, limit=limit).rows]
                assert sum(cells) == pytest.approx(whole, abs=1e-9, rel=0), (by, column)
                assert min(cells, default=0) >= 0
    seen = []
    for history in (clean, messy):
        with history.read() as db:
            tips = {(each.kind, each.tool): each.share for each in advice(db, Window(since="all")).advice}
        seen.append(tips | {row.name: row.input_tokens for row in breakdown(history).rows})
    assert seen[1] == pytest.approx(seen[0])
