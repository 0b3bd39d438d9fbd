"""Prompts whose history the provider keeps: they have results, but not the calls."""

import json

import pytest

from spanwatch.testing import Simulation, Trace
from tests.history.making import replayed

TURNS = 20


def chained(results: list[str], opening: list[dict], tool_spans: bool = False, ids_match: bool = True) -> Trace:
    trace, prompt = Trace("shop"), [{"role": "user", "content": "Where is my kettle?"}]
    for turn, result in enumerate(results):
        call_id = f"call_{turn:024}"
        call = {"type": "function_call", "call_id": call_id, "name": "search_orders", "arguments": '{"q": "kettle"}'}
        messages = {"gen_ai.input.messages": json.dumps(prompt), "gen_ai.output.messages": json.dumps([call])}
        trace.model(attributes=messages)
        if tool_spans:
            trace.tool("search_orders", {"q": "kettle"}, result)
        prompt = [
            *opening,
            {"type": "function_call_output", "call_id": call_id if ids_match else "other", "output": result},
        ]
    return trace.end()


@pytest.mark.parametrize("opening", [[], [{"type": "item_reference", "id": "fc_1"}]], ids=["chained", "referred"])
@pytest.mark.parametrize("tool_spans", [False, True])
def test_a_loop_is_killed_and_each_call_counts_once(opening, tool_spans):
    trace = chained(['["order 17", "order 70"]'] * TURNS, opening, tool_spans)
    assert ("loop", "kill") in [(found.detector, found.action) for found in Simulation().play(trace)]
    [run] = replayed(trace)
    assert run.totals.tool_calls == TURNS - (not tool_spans)


@pytest.mark.parametrize("ids_match", [True, False])
def test_the_same_call_with_new_results_is_no_loop(ids_match):
    results = [json.dumps([f"order {word}"]) for word in "abcdefghijklmnopqrst"]
    assert [
        found for found in Simulation().play(chained(results, [], ids_match=ids_match)) if found.detector == "loop"
    ] == []
