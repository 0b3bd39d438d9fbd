"""Sources that state tokens, failures or providers in ways of their own."""

import gzip
import json
from functools import cache

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from spanwatch.control.records import FindingRecord
from spanwatch.detectors.run import Summary
from spanwatch.doctor import checks
from spanwatch.doctor.survey import survey
from spanwatch.prices import Prices
from spanwatch.protocol.step import Step
from spanwatch.settings import Settings
from spanwatch.streams.replay import Replay
from tests.spans.otlp import CAPTURES, CHAT, TOOL, step_of, steps_of

FOLDER = CAPTURES.parent / "counts"
TRUTH = json.loads((FOLDER / "expected.json").read_text())
PRICES = Prices()


@cache
def captured(stack: str) -> list[Step]:
    """The same by every route, so all that follows holds through the agent library too."""
    steps = steps_of(TracesData.FromString(gzip.decompress((FOLDER / f"{stack}.pb.gz").read_bytes())))
    return sorted(steps, key=lambda step: step.end)


def scenario_steps(stack: str, scenario: str) -> list[Step]:
    return [step.__copy__() for step in captured(stack) if step.trace_id in TRUTH[stack][scenario]["traces"]]


def alerts(steps: list[Step]) -> set[str]:
    results = Replay(Settings()).run([steps])
    return {one.detector for one in results if isinstance(one, FindingRecord) and one.action != "record"}


def usage(sent: int, received: int, **more: int) -> dict:
    counts = {"input_tokens": sent, "output_tokens": received} | more
    return CHAT | {f"gen_ai.usage.{name}": value for name, value in counts.items()}


SCENARIOS = [(stack, scenario) for stack in TRUTH for scenario in TRUTH[stack] if scenario != "packages"]


@pytest.mark.parametrize(("stack", "scenario"), SCENARIOS)
def test_totals_are_the_scripted_models_and_only_faults_alert(stack, scenario):
    [run] = [one for one in Replay(Settings()).run([scenario_steps(stack, scenario)]) if isinstance(one, Summary)]
    truth = {key: value for key, value in TRUTH[stack][scenario].items() if key != "traces"}
    assert {key: getattr(run.totals, key) for key in truth} == pytest.approx(truth)
    name = scenario.removeprefix("openai_").removeprefix("anthropic_")
    faults = {"loop": {"loop"}, "truncated": {"truncation"}, "empty": {"empty_result"}}
    assert alerts(scenario_steps(stack, scenario)) == faults.get(name, set())


def test_a_denial_in_claude_code_is_a_refusal():
    denied = [step for step in scenario_steps("claude_code", "denied") if step.failed]
    assert [(step.name, step.result.refused) for step in denied] == [("Bash", True)] * 3


def test_claude_codes_own_cost_is_the_list_price_with_writes_for_an_hour():
    for step in (step for step in scenario_steps("claude_code", "healthy") if step.kind == "model"):
        stated, step.cost_usd = step.cost_usd, None
        assert PRICES.cost(step) == pytest.approx(stated)


def test_claude_codes_bare_input_count_leaves_out_the_cache():
    counts = {"model": "claude-sonnet-4-5", "input_tokens": 900, "output_tokens": 5, "cache_read_tokens": 100}
    assert step_of(counts, "claude_code.llm_request", scope="com.anthropic.claude_code.tracing").input_tokens == 1000


@pytest.mark.parametrize(
    ("stack", "variable"), [("claude_code", "OTEL_TRACES_EXPORT_INTERVAL"), ("spring_ai_2", "OTEL_BSP_SCHEDULE_DELAY")]
)
def test_doctor_names_the_variable_that_the_source_reads(stack, variable):
    steps = [step.__copy__() for step in captured(stack)]
    for step in steps:
        step.arrival = step.end + 5
    [agent] = survey(steps, PRICES).values()
    assert variable in checks.late_spans(agent).cure


def test_doctor_is_not_misled_by_a_tool_that_only_gives_the_answer():
    asks = step_of(CHAT | {"gen_ai.response.finish_reasons": ["tool_calls"]})
    answer = step_of(TOOL | {"gen_ai.tool.name": "final_answer", "input.value": "Done.", "output.value": "Done."})
    assert checks.no_tools(survey([asks, answer], PRICES)["shop"])
    assert checks.content_off(survey([asks, step_of(TOOL), answer], PRICES)["shop"]).blinds == ("empty_result",)


@pytest.mark.parametrize(
    ("result", "failed"),
    [("卡片被拒绝", True), ("404 Not Found", True), ('"It ships"', False), ("-1.5", False), ('{"cut": "he', False)],
)
def test_a_spring_tool_that_throws_has_a_bare_message_for_its_result(result, failed):
    assert step_of({"spring.ai.kind": "tool_call", "spring.ai.tool.call.result": result}).failed == failed


@pytest.mark.parametrize(
    ("model", "counts", "billed"),
    [
        ("gemini-2.5-flash", {"total_tokens": 4350}, 3150),
        ("models/gemini-2.5-pro", {"total_tokens": 1400, "reasoning_tokens": 50}, 200),
        ("gemini-2.5-pro", {"total_tokens": 9000, "reasoning_tokens": 50}, 200),  # the rest is what its tools read
        ("gemini-2.5-pro", {"total_tokens": 1350, "reasoning_tokens": 50}, 150),
        ("any", {"reasoning_tokens": 3000}, 3150),
        ("o3", {"reasoning_tokens": 100}, 150),
        ("claude-sonnet-4-5", {"total_tokens": 4350}, 150),  # the rest is its cache
    ],
)
def test_thinking_is_billed_as_output(model, counts, billed):
    assert step_of(usage(1200, 150, **counts) | {"gen_ai.request.model": model}).output_tokens == billed


@pytest.mark.parametrize(
    ("details", "counts"),
    [
        ({"input": 0, "output": 0, "total": 5200, "input_modality_1": 5000, "output_modality_1": 200}, (5000, 200, 0)),
        ({"input": 10, "input_audio_tokens": 90, "output": 5, "output_reasoning_tokens": 20}, (100, 25, 0)),
        ({"input": 100, "input_audio": 90, "output": 25, "output_reasoning": 20, "total": 125}, (100, 25, 0)),
        ({"input": 0, "input_text": 100, "input_cache_read": 60, "output": 25, "total": 125}, (100, 25, 0)),
        ({"input": 10, "input_cache_creation_5m": 20, "input_cache_creation_1h": 70, "output": 5}, (100, 5, 70)),
        (
            {"input_tokens": 10, "output_tokens": 5, "cache_creation_input_tokens": 90}
            | {"cache_creation": {"ephemeral_1h_input_tokens": 70}},
            (100, 5, 70),
        ),
    ],
)
def test_langfuses_buckets_are_added_up_once(details, counts):
    step = step_of(
        {"langfuse.observation.type": "generation", "langfuse.observation.usage_details": json.dumps(details)}
    )
    assert (step.input_tokens, step.output_tokens, step.cache_write_1h_tokens) == counts


def cost(model: str, provider: str, address: str = "", port: int = 443) -> float | None:
    named = {"gen_ai.request.model": model, "gen_ai.system": provider}
    return PRICES.cost(step_of(usage(10_000, 100) | named | {"server.address": address, "server.port": port}))


@pytest.mark.parametrize(
    ("model", "address", "seller"),
    [
        ("llama-3.3-70b-versatile", "api.groq.com", "groq"),
        ("openai/gpt-oss-120b", "https://api.groq.com/openai/v1/", "groq"),
        ("deepseek/deepseek-r1", "openrouter.ai", "openrouter"),
        ("glm-4-plus", "open.bigmodel.cn", "zhipuai"),
        ("gpt-4o", "localhost", "openai"),
        ("deepseek-chat", "gateway.example.com", "deepseek"),
    ],
)
def test_an_openai_client_is_priced_by_its_server(model, address, seller):
    assert cost(model, "openai", address) == cost(model, seller) > 0


@pytest.mark.parametrize(
    ("model", "address", "port"),
    [
        ("deepseek-r1", "gpu.example.com", 11434),
        ("deepseek-r1", "http://ollama/v1", 80),
        ("deepseek-r1:8b", "::1", 8000),
        ("openai/gpt-oss-120b", "10.0.0.7", 8000),
    ],
)
def test_a_model_on_ones_own_server_has_no_list_price(model, address, port):
    assert cost(model, "openai", address, port) is None


@pytest.mark.parametrize("provider", ["AWS", "aws.bedrock", "anthropic"])
@pytest.mark.parametrize(
    "name", ["amazon.nova-pro-v1:0", "meta.llama3-1-70b-instruct-v1:0", "anthropic.claude-3-haiku-20240307-v1:0"]
)
def test_a_bedrock_name_needs_no_vendor(name, provider):
    assert cost(name.partition(".")[2], provider) == cost(name, "aws") > 0


def test_a_free_model_costs_nothing_where_it_is_free():
    assert cost("deepseek/deepseek-r1:free", "openai", "openrouter.ai") == cost("gemma-3", "google") == 0
    assert cost("gemma-3", "") is None


@pytest.mark.parametrize("escaped", [False, True])
@pytest.mark.parametrize(
    ("sentence", "tokens"), [("请查一下这个订单的物流状态。", 9), ("Please look up where this order is. ", 9)]
)
@pytest.mark.parametrize(("times_the_window", "cut"), [(1, False), (1.8, True)])
def test_a_silently_cut_prompt_is_found_in_chinese_as_in_english(sentence, tokens, times_the_window, cut, escaped):
    text = sentence * round(times_the_window * 4096 / tokens)
    prompt = json.dumps([{"role": "user", "parts": [{"type": "text", "content": text}]}], ensure_ascii=escaped)
    assert alerts([step_of(usage(4096, 50) | {"gen_ai.input.messages": prompt})]) == ({"truncation"} if cut else set())


def test_a_long_output_that_was_clipped_is_only_recorded():
    results = Replay(Settings()).run([scenario_steps("smolagents_code", "cut")])
    assert {(one.detector, one.action) for one in results if isinstance(one, FindingRecord)} == {
        ("truncation", "record")
    }
