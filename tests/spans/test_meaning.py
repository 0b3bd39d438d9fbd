"""What single spans mean. `step_of` also checks that protobuf, JSON and the agent library agree."""

import json

import pytest

from spanwatch.detectors.run import Summary
from spanwatch.protocol.step import Allowance
from spanwatch.settings import Settings
from spanwatch.spans.mapping import Mapping
from spanwatch.streams.replay import Replay
from tests.spans.otlp import CHAT, START, TOOL, request, span, step_of, steps_of

USAGE = {"llm.model": "gpt-4o", "llm.prompt_tokens": 10}
RESULT, ARGUMENTS = "gen_ai.tool.call.result", "gen_ai.tool.call.arguments"


def usage(**counts):
    return CHAT | {f"gen_ai.usage.{key}": value for key, value in counts.items()}


@pytest.mark.parametrize(
    ("name", "attributes", "kind", "subject"),
    [
        ("x", {"gen_ai.operation.name": "embeddings", "gen_ai.request.model": "e5"}, "embedding", "e5"),
        ("x", {"openinference.span.kind": "RETRIEVER"}, "retrieval", "x"),
        ("x", {"openinference.span.kind": "GUARDRAIL"}, "guardrail", "x"),
        ("handoff to billing", {"openinference.span.kind": "TOOL"}, "handoff", "handoff to billing"),
        ("lookup.tool", {"traceloop.span.kind": "tool"}, "tool", "lookup"),
        ("chat gpt-4o", {"gen_ai.operation.name": "chat"}, "model", "gpt-4o"),
        ("x", {"spring.ai.kind": "chat_client", "gen_ai.operation.name": "framework"}, "agent", "x"),
        ("x", {"spring.ai.kind": "tool_call", "spring.ai.tool.definition.name": "book"}, "tool", "book"),
        ("call", {"spring.ai.kind": "advisor", "gen_ai.operation.name": "framework"}, "other", "call"),
        ("tools/call read", {"mcp.method.name": "tools/call"}, "tool", "read"),
        ("tools/list", {"mcp.method.name": "tools/list"}, "other", "tools/list"),
        ("llm_call", USAGE, "model", "gpt-4o"),
        ("summarise", USAGE, "model", "gpt-4o"),
        ("gen_ai.client.generate", {"gen_ai.request.model": "m"}, "model", "m"),
        ("tool_exec", {"tool.name": "search"}, "tool", "search"),
        ("gen_ai.tool.search", {}, "tool", "search"),
        ("agent_run", USAGE, "agent", "agent_run"),
        ("agent.iteration.3", {"tool.name": "search"}, "step", "agent.iteration.3"),
        ("agent.workflow", {}, "workflow", "agent.workflow"),
        ("handle", {"llm.prompt_tokens": 10}, "step", "handle"),
        ("agent.approval", {}, "approval", "agent.approval"),
        ("sandbox.exec", {}, "sandbox", "sandbox.exec"),
        ("judge", {"gen_ai.evaluation.name": "tone"}, "evaluation", "judge"),
        ("x", {"spanwatch.kind": "sandbox"}, "sandbox", "x"),
        ("parse_user_agent", {}, "other", "parse_user_agent"),
        ("chat message", {}, "other", "chat"),
        ("save_car", {"model": "Golf"}, "other", "save_car"),
        ("POST /chat", {"http.request.method": "POST", "gen_ai.request.model": "m"}, "other", "POST"),
    ],
)
def test_kinds(name, attributes, kind, subject):
    step = step_of(attributes, name)
    assert (step.kind, step.name) == (kind, subject)


@pytest.mark.parametrize(
    ("reason", "finish"),
    [
        *((reason, "length") for reason in ("length", "MAX_TOKENS", "max_output_tokens", "FinishReason.MAX_TOKENS")),
        *((reason, "length") for reason in ('["length"]', ["stop", "length"], "model_context_window_exceeded")),
        *((reason, "tool_calls") for reason in ("tool_call", "tool-calls", "tool_use", "function_call")),
        *((reason, "stop") for reason in ("STOP", "end_turn", "stop_sequence", "COMPLETE")),
        *((reason, "filter") for reason in ("content_filter", "SAFETY", "refusal")),
        ("MALFORMED_FUNCTION_CALL", "error"),
        ("incomplete", "length"),
    ],
)
def test_finish_reasons(reason, finish):
    step = step_of(CHAT | {"gen_ai.response.finish_reasons": reason})
    assert (step.finish, step.truncated) == (finish, finish == "length")


@pytest.mark.parametrize(("output", "limit", "cut"), [(1024, 1024, True), (1023, 1024, False), (1, 1, False)])
def test_output_that_fills_its_limit_is_cut(output, limit, cut):
    assert step_of(usage(output_tokens=output) | {"gen_ai.request.max_tokens": limit}).truncated is cut
    parameters = {"llm.invocation_parameters": json.dumps({"max_completion_tokens": limit})}
    assert step_of(usage(output_tokens=output) | parameters).truncated is cut


def test_a_model_that_talks_of_finish_reasons_is_not_cut():
    answer = json.dumps({"content": 'Check for {"finish_reason": "length"}.'})
    assert not step_of(CHAT | {"output.value": answer}).truncated
    assert not step_of(CHAT, error="Invalid 'max_output_tokens': below the minimum").truncated


@pytest.mark.parametrize(
    ("given", "count"),
    [
        *((given, 1200) for given in (1200, 1200.0, "1200", " 1200.0 ", "1,200", "1.2e3")),
        (0, 0),
        *((given, None) for given in (-1, 2**62, float("nan"), float("inf"), "NaN", "many", "", True, [1])),
    ],
)
def test_counts(given, count):
    assert step_of(usage(input_tokens=given)).input_tokens == count


@pytest.mark.parametrize(
    ("counts", "sent", "received"),
    [
        ({"input_tokens": 1000, "cache_read_tokens": 600, "cache_write_tokens": 100}, 1000, 50),
        ({"input_tokens": 300, "cache_read_tokens": 600, "cache_write_tokens": 100}, 1000, 50),
        ({"input_tokens": 1000, "cache_read_tokens": 600, "total_tokens": 1650}, 1600, 50),
        ({"input_tokens": 1000, "cache_read_tokens": 600, "total_tokens": 1050}, 1000, 50),
        ({"input_tokens": 1000, "reasoning_tokens": 30, "total_tokens": 1050}, 1000, 50),
        ({"input_tokens": 1000, "reasoning_tokens": 30, "total_tokens": 1080}, 1000, 80),
    ],
)
def test_cache_and_reasoning_tokens_count_once_inside_or_beside(counts, sent, received):
    step = step_of(usage(output_tokens=50, **counts))
    assert (step.input_tokens, step.output_tokens) == (sent, received)


def test_langfuse_usage_and_cost():
    step = step_of(
        {
            "langfuse.observation.type": "generation",
            "langfuse.observation.usage_details": '{"input": 700, "input_cache_read": 300, "output": 5}',
            "langfuse.observation.cost_details": '{"input": 0.5, "output": 0.25}',
        }
    )
    assert (step.input_tokens, step.cached_input_tokens, step.output_tokens, step.cost_usd) == (1000, 300, 5, 0.75)


def test_claude_code_counts_a_tool_once_and_cache_beside_input():
    def child(number, parent, name, attributes, start, end, **more):
        times = {"start_time_unix_nano": START + start * 10**9, "end_time_unix_nano": START + end * 10**9}
        return span(
            f"claude_code.{name}", attributes, number=number, parent_span_id=parent.to_bytes(8), **times, **more
        )

    tokens = {"input_tokens": 900, "cache_read_tokens": 500, "cache_creation_tokens": 100, "output_tokens": 7}
    spans = [
        child(2, 1, "llm_request", {"model": "claude-haiku-4-5", "ttft_ms": 250, **tokens}, 0, 1),
        child(5, 4, "tool.blocked_on_user", {"decision": "accept"}, 2, 3),
        child(6, 4, "tool.execution", {"success": False, "error": "ShellError"}, 3, 4, error="ShellError"),
        child(4, 3, "tool", {"tool_name": "Bash", "full_command": "make"}, 2, 4),
        child(3, 1, "tool", {"tool_name": "Agent"}, 1, 5),
        child(1, 0, "interaction", {"user_prompt": "<REDACTED>"}, 0, 5),
    ]
    steps = steps_of(request(*spans, scope="com.anthropic.claude_code.tracing"))
    assert [step.kind for step in steps] == ["model", "approval", "tool", "tool", "tool", "agent"]
    assert steps[0].first_token_seconds == 0.25
    (run,) = (run for run in Replay(Settings()).run([steps]) if isinstance(run, Summary))
    assert (run.totals.input_tokens, run.totals.tool_calls, run.totals.tool_errors) == (1500, 2, 1)


@pytest.mark.parametrize("result", ["", " ", '""', "[]", "{}", "null", "None", []])
def test_empty_results(result):
    assert step_of(TOOL | {RESULT: result}).empty


@pytest.mark.parametrize("result", ["0", 0, "false", False, {"rows": [1]}, "The redacted file is ready."])
def test_answers(result):
    step = step_of(TOOL | {RESULT: result})
    assert step.result is not None
    assert not (step.empty or step.failed or step.redacted)


@pytest.mark.parametrize("text", ["__REDACTED__", "[REDACTED]", "<REDACTED>", "****", "[Scrubbed due to 'auth']"])
def test_redacted_content_is_unknown(text):
    step = step_of(TOOL | {RESULT: text, ARGUMENTS: text})
    assert (step.arguments, step.result, step.empty, step.redacted) == (None, None, False, True)


def test_absent_content_is_unknown_unless_a_count_says_none():
    assert (step_of(TOOL).result, step_of(TOOL).empty) == (None, False)
    assert step_of(TOOL | {"app.tool.result_count": 0}).empty
    assert not step_of(TOOL | {"app.tool.result_count": 3}).empty


def test_structured_and_serialised_arguments_are_equal():
    assert (
        step_of(TOOL | {ARGUMENTS: {"q": ["b", "a"]}}).arguments
        == step_of(TOOL | {ARGUMENTS: '{"q":["b","a"]}'}).arguments
    )


def test_tool_parameters_are_arguments_except_in_openinference():
    attributes = {"tool.name": "search", "tool.parameters": '{"q": "x"}'}
    assert step_of(attributes).arguments is not None
    assert step_of(attributes | {"openinference.span.kind": "TOOL"}).arguments is None


@pytest.mark.parametrize(
    "wrapped",
    [
        '{"type": "tool", "data": {"content": "out of stock", "tool_call_id": "ID"}}',
        '{"content": "out of stock", "type": "tool", "tool_call_id": "ID"}',
        '{"graph": null, "update": {"messages": [{"content": "out of stock", "tool_call_id": "ID"}]}, "goto": []}',
        "content='out of stock' name='search' tool_call_id='ID'",
        '[{"type": "text", "text": "out of stock", "id": "ID"}]',
    ],
)
def test_wrappers_come_off(wrapped):
    step = step_of({"openinference.span.kind": "TOOL", "output.value": wrapped})
    assert step.result == step_of(TOOL | {RESULT: "out of stock"}).result


@pytest.mark.parametrize(
    "more",
    [
        {"attributes": TOOL | {RESULT: ""}, "error": ""},
        {"attributes": TOOL | {"error.type": "Timeout"}},
        {"attributes": TOOL | {"tool.execution_status": "failed"}},
        {"attributes": TOOL | {"tool.success": False}},
        {"attributes": TOOL | {"tool.error": "no such order"}},
        {"attributes": TOOL | {RESULT: '{"isError": true, "content": []}'}},
        {"attributes": TOOL, "error": "InterruptedError: system call"},
    ],
)
def test_failures(more):
    step = step_of(**more)
    assert (step.failed, step.empty, step.paused) == (True, False, False)


@pytest.mark.parametrize(
    "more",
    [
        {"events": [("exception", {"exception.type": "langgraph.errors.GraphInterrupt"})]},
        {"events": [("exception", {"exception.type": "asyncio.exceptions.CancelledError"})]},
        {"attributes": TOOL | {"error.type": "ApprovalRequired"}},
        {"attributes": TOOL | {"tool.status": "cancelled"}},
        {"attributes": TOOL | {"spanwatch.killed": True}},
        {"error": "GraphInterrupt((Interrupt(value='Refund?'),))"},
        {
            "attributes": TOOL | {RESULT: '{"error": "This tool call requires confirmation"}'},
            "scope": "gcp.vertex.agent",
        },
    ],
)
def test_a_pause_is_no_failure(more):
    step = step_of(**{"attributes": TOOL, "error": "stopped"} | more)
    assert (step.failed, step.empty, step.paused, step.result) == (False, False, True, None)


def test_a_handled_exception_is_no_failure():
    assert not step_of(TOOL, events=[("exception", {"exception.type": "ValueError", "exception.message": "x"})]).failed
    assert not step_of(TOOL | {"tool.error": False}).failed


def test_facts_that_only_events_hold():
    def details(key, value):
        return [("gen_ai.client.inference.operation.details", {f"gen_ai.{key}": value})]

    def messages(key, **part):
        return details(key, json.dumps([{"role": "tool", "parts": [{"id": "changes", **part}]}]))

    answer = details("output.messages", [{"role": "assistant", "finish_reason": "length"}])
    step = step_of(CHAT, events=details("usage.input_tokens", 9) + answer)
    assert (step.input_tokens, step.truncated) == (9, True)
    call = messages("input.messages", type="tool_call", arguments={"q": "x"})
    response = messages("output.messages", type="tool_call_response", response=[{"text": "[]"}])
    step, plain = step_of(TOOL, scope="strands", events=call + response), step_of(TOOL | {ARGUMENTS: '{"q": "x"}'})
    assert (step.arguments, step.empty) == (plain.arguments, True)


def test_only_a_message_that_tells_failures_apart_stands_in_for_the_result():
    assert step_of(TOOL, error="no order 17").result != step_of(TOOL, error="no such user").result
    assert step_of(TOOL, error="TOOL_ERROR").result is None
    assert step_of(TOOL, error="Error details are redacted.").result is None


def test_a_prompt_is_measured_without_its_pictures_and_escapes():
    parts = [{"type": "text", "content": "день " * 2000}, {"type": "blob", "content": "QUJD" * 50_000}]
    messages = json.dumps([{"role": "user", "parts": [*parts, {"type": "reasoning", "content": "so " * 900}]}])
    assert step_of(usage(input_tokens=900) | {"gen_ai.input.messages": messages}).prompt_size == 10_000
    flat = {"gen_ai.prompt.0.content": "one two", "gen_ai.prompt.1.content": "a b"}
    assert step_of(usage(input_tokens=900) | flat).prompt_size == 10


def test_dimensions_come_from_the_span_before_its_resource():
    step = step_of(
        {"session.id": "s1", "user.id": 42, "tenant.id": "t1", "spanwatch.dimension.tenant": "stamped"},
        resource={"service.version": "1.2", "deployment.environment.name": "prod", "user.id": "robot", "zone": "eu"},
        mapping=Mapping(dimensions={"region": "zone"}),
    )
    own = {"session": "s1", "user": "42", "tenant": "stamped"}
    assert step.dimensions == own | {"agent_version": "1.2", "environment": "prod", "region": "eu"}


def test_scores_come_from_attributes_and_events():
    def result(name, **score):
        values = {f"gen_ai.evaluation.score.{key}": value for key, value in score.items()}
        return {"gen_ai.evaluation.name": name, **values}

    events = [result("tone", value=0.5), result("safe", label="fail"), result("odd", value=float("nan"))]
    step = step_of(
        result("relevance", value=4) | {"eval.truth.score": "0.9", "spanwatch.score.speed": -1},
        events=[("gen_ai.evaluation.result", event) for event in events],
    )
    assert step.scores == {"tone": 0.5, "safe": 0.0, "relevance": 4.0, "truth": 0.9, "speed": -1.0}


def test_stamps():
    budget = {"spanwatch.budget.usd": 0.5, "spanwatch.budget.steps": "20", "spanwatch.budget.tokens": -5}
    step = step_of(TOOL | budget | {"spanwatch.run.id": "00F067AA0BA902B7", "spanwatch.agent": "refunds"})
    assert (step.run_id, step.agent, step.allowance) == ("00f067aa0ba902b7", "refunds", Allowance(0.5, None, 20))
    assert step_of(TOOL | {"spanwatch.run.id": "../x"}).run_id == ""


def test_a_mapping_beats_the_built_in_names():
    mapping = Mapping(names={"ask [*]": "model"}, kinds={"op": {"Run": "tool"}}, input_tokens="in", result="done/text")
    assert step_of({"in": 5, "llm.prompt_tokens": 9}, "ask [1]", mapping=mapping).input_tokens == 5
    step = step_of(CHAT | {"op": "run"}, "lookup", mapping=mapping, events=[("done", {"text": "[]"})])
    assert (step.kind, step.name, step.empty) == ("tool", "lookup", True)
