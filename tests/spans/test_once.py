"""One call counts once, however its spans tell of it, and content is read wherever a program puts it."""

import json
import random

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from spanwatch.content.results.reduction import reduce_arguments, reduce_result
from spanwatch.control.records import FindingRecord
from spanwatch.detectors.run import Summary, Totals
from spanwatch.engine.ledger.ledger import Ledger, SavedLedger
from spanwatch.protocol.step import Step
from spanwatch.settings import Settings
from spanwatch.streams.replay import Replay
from tests.spans.otlp import CHAT, TOOL, step_of
from tests.spans.test_counts import PRICES, captured

ONE_ID = "call_0123456789abcdef"


def results(steps: list[Step], seed: int = 0) -> list:
    steps = [step.__copy__() for step in steps]
    if seed:
        random.Random(seed).shuffle(steps)
        for step in steps:
            step.arrival = steps[0].arrival
    return list(Replay(Settings()).run([steps]))


def totals(steps: list[Step], seed: int = 0) -> Totals:
    [run] = [one for one in results(steps, seed) if isinstance(one, Summary)]
    return run.totals


def actions(steps: list[Step]) -> set[tuple[str, str]]:
    return {(one.detector, one.action) for one in results(steps) if isinstance(one, FindingRecord)}


class Spans(list[Step]):
    now = 1_790_000_000.0

    def add(self, kind: str, name: str, seconds: float, parent: str = "f" * 16, **fields: object) -> Step:
        start, self.now = self.now, self.now + seconds + 0.01
        end = start + seconds
        self.append(Step("a" * 32, f"{len(self) + 1:016x}", parent, "shop", kind, name, start, end, end, **fields))
        return self[-1]

    def model(self, turn: int, seconds: float = 1.0, call_id: str | None = None) -> None:
        call_id = f"resp_{turn:020}" if call_id is None else call_id
        self.add("model", "gpt-4o", seconds, call_id=call_id, input_tokens=1000 + 37 * turn**2, output_tokens=50)

    def tool(self, page: int, seconds: float, call_id: str) -> None:
        arguments, result = reduce_arguments({"page": page}), reduce_result(f"The text of {'page ' * page}")
        self.add("tool", "read", seconds, call_id=call_id, arguments=arguments, result=result)


def replaying(turns: int, tool_seconds: float, stuck: bool = False) -> Spans:
    spans = Spans()
    for latest in range(turns):
        for turn in range(latest + 1):
            spans.model(turn, 1.0 if turn == latest else 0.002)
            page, call_id = (1, ONE_ID) if stuck else (turn + 1, f"call_{turn}")
            spans.tool(page, tool_seconds if turn == latest else 0.002, call_id)
    return spans


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("stack", "counts"),
    [
        ("temporal", (7, 6, 0, 9800)),
        ("mcp_gateway", (3, 2, 0, 3600)),
        ("agent_framework_cut", (4, 0, 0, 5000)),
        ("llama_index", (4, 3, 1, 5000)),
        ("pipecat", (9, 8, 8, 13500)),
    ],
)
def test_real_programs_have_the_scripted_models_counts_in_any_order(stack, counts, seed):
    run = totals(captured(stack), seed)
    assert (run.llm_calls, run.tool_calls, run.tool_errors, run.input_tokens) == counts


def test_llama_indexs_empty_response_is_empty():
    assert [step.empty for step in captured("llama_index") if step.kind == "tool"] == [True, False, True]
    assert ("empty_result", "notify") in actions(captured("llama_index"))


def test_gemini_clis_tools_are_read_without_their_records():
    found, missing, long, nothing, shell = (step for step in captured("gemini_cli") if step.kind == "tool")
    assert (found.arguments, found.result) == (reduce_arguments({"file_path": "a.txt"}), reduce_result("kettle " * 3))
    assert missing.failed and missing.result.missing and nothing.empty
    assert long.result is None and not long.failed  # the span cut it, but the model saw all
    assert shell.result == reduce_result("Output: hi")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("tool_seconds", [0.002, 0.8])
def test_a_replay_is_not_counted_in_any_order(tool_seconds, seed):
    run = totals(replaying(8, tool_seconds), seed)
    assert (run.llm_calls, run.tool_calls, run.output_tokens) == (8, 8, 400)


def test_replays_are_no_loop_even_past_the_ledgers_window():
    spans = replaying(60, 0.01)
    assert (totals(spans).llm_calls, totals(spans).tool_calls) == (60, 60)
    assert not {action for detector, action in actions(spans) if detector == "loop"}


def test_one_replay_of_a_long_run_is_not_counted():
    spans = Spans()
    for seconds in (1.0, 0.002):
        for turn in range(1100):
            spans.model(turn, seconds)
            spans.tool(1, seconds, f"call_{turn}")
    assert (totals(spans).llm_calls, totals(spans).tool_calls) == (1100, 1100)


@pytest.mark.parametrize("seed", range(3))
def test_a_tool_that_really_runs_again_under_one_id_counts_among_replays(seed):
    assert totals(replaying(8, 0.8, stuck=True), seed).tool_calls == 8


@pytest.mark.parametrize("response_id", [None, "", "chatcmpl-1"])
def test_one_id_for_every_quick_call_merges_nothing(response_id):
    spans = Spans()
    for turn in range(10):
        spans.model(0 if response_id else turn, call_id=response_id)
        spans.tool(1, 0.002, ONE_ID)
    assert (totals(spans).llm_calls, totals(spans).tool_calls) == (10, 10)


def test_a_restored_ledger_knows_a_replay():
    ledger = Ledger()
    for step in replaying(4, 0.8):
        ledger.add_call(step, PRICES.cost)
        ledger = Ledger.restore(msgpack.decode(msgpack.encode(ledger.dump()), type=SavedLedger), PRICES.cost)
    assert (ledger.totals.llm_calls, ledger.totals.tool_calls) == (4, 4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["model", "step"])
@pytest.mark.parametrize("lasts", [True, False], ids=["through its calls", "no time"])
def test_a_total_beside_its_calls_is_not_added_to_them(lasts, kind, seed):
    spans = Spans()
    for turn in range(3):
        spans.model(turn, call_id="")
    alone = totals(spans)
    total = spans.add(kind, "gpt-4o", 0.0, input_tokens=alone.input_tokens, output_tokens=alone.output_tokens)
    total.start = spans[0].start if lasts else total.end
    assert (totals(spans, seed).llm_calls, totals(spans, seed).input_tokens) == (3, alone.input_tokens)


def test_a_long_call_beside_short_ones_is_a_call():
    spans = Spans()
    for turn in range(3):
        spans.model(turn, call_id="")
    spans.append(replace(spans[0], span_id="b" * 16, end=spans.now, input_tokens=9000, output_tokens=150))
    assert totals(spans).llm_calls == 4


def test_openclaws_total_is_no_call():
    assert step_of(CHAT | {"gen_ai.usage.input_tokens": 900}, "openclaw.model.usage", scope="openclaw").kind == "step"


@pytest.mark.parametrize(
    ("outer", "dialect", "calls"),
    [
        ("repo_fetch", "mcp", 1),
        ("Repo-Fetch", "mcp", 1),
        ("fetch_mcp_repo", "mcp", 1),
        ("prefetch", "mcp", 2),
        ("batch_fetch", "gen_ai", 2),
    ],
)
def test_a_servers_name_around_a_tools_makes_no_second_call(outer, dialect, calls):
    spans = Spans()
    around = spans.add("tool", outer, 1.0)
    spans.append(replace(around, span_id="b" * 16, parent_id=around.span_id, name="fetch", dialect=dialect))
    assert totals(spans).tool_calls == totals(spans[::-1]).tool_calls == calls


@pytest.mark.parametrize(
    "reason", ["MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS", "malformed_tool_use", "error"]
)
def test_a_finish_reason_can_fail_a_call(reason):
    assert step_of(CHAT | {"gen_ai.response.finish_reasons": [reason]}).failed
    output = [{"role": "assistant", "parts": [], "finish_reason": reason}]
    assert step_of(CHAT | {"gen_ai.output.messages": json.dumps(output)}).failed


@pytest.mark.parametrize(
    "attributes",
    [
        {"web_search.error": "the index is gone"},
        {"acme.search.error.message": "the index is gone"},
        {"web_search.result": "Error: the index is gone"},
        {"gen_ai.tool.call.result": '{"web_search": "Error: the index is gone"}'},
        {"gen_ai.tool.call.result": '{"web_search_error": "the index is gone"}'},
        {"gen_ai.tool.call.result": "[web_search] Error: the index is gone"},
    ],
)
def test_a_failure_under_the_tools_own_name_is_read(attributes):
    step = step_of(TOOL | {"gen_ai.tool.name": "web_search"} | attributes)
    assert step.failed and step.result


@pytest.mark.parametrize("attributes", [{"cache.error": "it was cold"}, {"search.error": ""}, {"search.error": False}])
def test_other_errors_fail_no_tool(attributes):
    assert not step_of(TOOL | attributes).failed
