import json
import random
import subprocess
import sys
import time
import tomllib

import pytest
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

from spanwatch.detectors import Detector
from spanwatch.detectors.loading import load_detectors
from spanwatch.doctor import diagnose
from spanwatch.intake.otlp import Intake
from spanwatch.prices import Prices
from spanwatch.spans.mapping import Mapping
from spanwatch.testing import Trace
from tests.spans.otlp import CAPTURES, CHAT, EXPECTED, TOOL, capture, request, span, step_of, steps_of
from tests.support.waiting import until


def steps(*requests):
    return [step for data in requests for step in Intake().protobuf(data, None).steps]


def healthy(seed=0, **options):
    return Trace(seed=seed, **options).turn("search", {"q": "x"}, "one hit").answer().end()


def examine(found, *detectors):
    (agent,) = diagnose(found, load_detectors(detectors, {}), Prices(), {})
    return {problem.code: problem for problem in agent.problems}, {s.detector: s.state for s in agent.detectors}


def scenario(stack, name):
    return [s for s in steps(capture(stack).SerializeToString()) if s.trace_id in EXPECTED[stack][name]["traces"]]


def test_a_sound_agent_has_no_problem():
    problems, states = examine(steps(*(healthy(seed).protobuf() for seed in range(50))))
    assert problems == {}
    assert {name for name, state in states.items() if state != "works"} == {"quality"}


@pytest.mark.parametrize(
    ("stack", "setting"),
    [
        ("google_adk", "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"),
        ("langgraph_openinference", "OPENINFERENCE_HIDE_INPUTS"),
        ("langgraph_openllmetry", "TRACELOOP_TRACE_CONTENT"),
        ("pydantic_ai", "include_content"),
        ("strands", "gen_ai_unredacted_attributes"),
        ("vercel_ai", "recordOutputs"),
        ("openai_v2_manual", "gen_ai.tool.call.result"),
    ],
)
def test_content_off_names_the_frameworks_own_setting(stack, setting):
    problems, states = examine(scenario(stack, "loop_nocontent"))
    assert list(problems) == ["content_off"]
    assert setting in problems["content_off"].cure
    assert (states["loop"], states["empty_result"], states["tool_failure_rate"]) == ("limited", "blind", "works")
    assert stack == "google_adk" or examine(scenario(stack, "healthy"))[0] == {}


@pytest.mark.parametrize("stack", ["pydantic_ai", "langgraph_openinference", "strands"])
def test_prompts_that_hold_the_content_need_no_tool_spans(stack):
    found = [step for step in scenario(stack, "loop") if step.kind != "tool"]
    problems, states = examine(found)
    assert problems == {}
    assert {states[name] for name in ("loop", "empty_result", "tool_failure_rate")} == {"works"}

    calls = [step for step in found if step.kind == "model"]
    for number, step in enumerate(calls):
        step.trace_id, step.parent_id = random.Random(number).randbytes(16).hex(), ""
    assert examine(calls)[1]["loop"] == "limited"


def test_prompts_that_only_name_the_tools_show_no_results():
    problems, states = examine([step for step in scenario("pydantic_ai", "loop_nocontent") if step.kind != "tool"])
    assert (list(problems), states["loop"], states["empty_result"]) == (["no_tool_spans"], "blind", "blind")


def test_a_second_instrumentors_prompts_make_up_for_tool_spans_without_content():
    assert examine(scenario("pydantic_ai__double", "loop_nocontent"))[1]["loop"] == "works"


def test_lost_attributes_and_unpriced_models():
    found = steps(
        Trace().model("in-house").model(input_tokens=None, output_tokens=None, finish="stop").end().protobuf()
    )
    found[1].dropped_attributes = 9
    problems, states = examine(found)
    assert list(problems) == ["no_tool_spans", "dropped_attributes", "no_usage", "unpriced_model"]
    assert '[prices.models."in-house"]' in problems["unpriced_model"].cure
    assert (states["cost_spike"], states["loop"]) == ("limited", "blind")


@pytest.mark.parametrize(
    ("delays", "codes"),
    [((0.1, 0.2, 0.1, 0.3), []), ((4.5, 3, 2, 0.1), ["export_delay"]), ((-90, -89, -90, -90), ["wrong_clock"])],
)
def test_delays(delays, codes):
    found = steps(healthy().protobuf())
    for step, delay in zip(found, delays, strict=True):
        step.arrival += delay
    assert list(examine(found)[0]) == codes


def test_sampling_shows_in_the_trace_ids():
    traces = (healthy(seed) for seed in range(300))
    sampler = TraceIdRatioBased(0.1)
    kept = [trace for trace in traces if sampler.should_sample(None, int(trace.trace_id, 16), "").decision.is_sampled()]
    problems, _ = examine(steps(*(trace.protobuf() for trace in kept)))
    assert 8 < float(problems["sampling"].summary.split("about ")[1].split("%")[0]) <= 10


def test_broken_context_and_lost_spans():
    found = steps(healthy().protobuf())
    found[0].parent_id = "1" * 16
    assert list(examine(found)[0]) == ["lost_spans"]
    ids = random.Random(1)
    for step in found:
        step.trace_id, step.parent_id = ids.randbytes(16).hex(), ""
    problems, states = examine(found)
    assert (list(problems), states["loop"]) == (["broken_context"], "blind")


def test_spans_that_are_no_agents():
    problems, states = examine(steps(request(span("GET /")).SerializeToString()))
    assert (list(problems), set(states.values())) == (["no_agent_spans"], {"blind"})


def test_a_detector_without_its_features_is_blind():
    class Refunds(Detector):
        extractors = (lambda span: None,)

        def on_step(self, run, step):
            return None

    problems, states = examine(steps(healthy().protobuf()), Refunds)
    assert (list(problems), states["refunds"]) == (["no_features"], "blind")


def test_the_command_on_files():
    command = [sys.executable, "-m", "spanwatch", "doctor", CAPTURES / "agent_framework.pb.gz"]
    assert "cure     Set ENABLE_SENSITIVE_DATA=true." in subprocess.check_output(command, text=True)


def test_the_command_on_a_server(serve):
    server = serve()
    assert "No spans have come yet" in server.cli("doctor").stdout
    server.send(healthy(start=time.time() - 5).protobuf())
    until(lambda: server.get("/api/doctor").json()["diagnoses"])
    (agent,) = json.loads(server.cli("doctor", "--format", "json").stdout)["diagnoses"]
    assert [problem["code"] for problem in agent["problems"]] == ["export_delay"]


@pytest.mark.parametrize(
    ("bare", "arguments", "result", "limited"),
    [
        (9, None, None, {"loop", "struggle", "empty_result"}),
        (5, {"q": "x"}, None, {"loop", "struggle", "empty_result"}),
        (9, None, "one hit", {"loop", "struggle"}),
        (1, None, None, set()),
    ],
)
def test_detectors_are_limited_when_many_runs_lack_content(bare, arguments, result, limited):
    traces = [Trace(seed=seed).turn("search", arguments, result).answer().end() for seed in range(bare)]
    traces += [healthy(seed) for seed in range(bare, 10)]
    problems, states = examine(steps(*(trace.protobuf() for trace in traces)))
    assert {name for name, state in states.items() if state == "limited"} == limited
    assert [each.summary[:14] for each in problems.values()] == [f"{bare} of 10 traces"] * bool(limited)


def test_runs_of_a_tool_without_arguments_do_not_lack_content():
    traces = [healthy(), *(Trace(seed=seed).turn("clock", None, "noon").answer().end() for seed in range(1, 10))]
    assert examine(steps(*(trace.protobuf() for trace in traces)))[0] == {}


def test_messages_and_finish_reasons_that_most_runs_lack_are_missed():
    reply = {
        "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [{"type": "text", "content": "Hi"}]}])
    }
    traces = [Trace(seed=0).answer(prompt="Hello", attributes=reply).end()]
    traces += [Trace(seed=seed).model(finish=None).end() for seed in range(1, 10)]
    problems, states = examine(steps(*(trace.protobuf() for trace in traces)))
    assert problems["content_in_part"].summary == "9 of 10 traces lack messages."
    assert (states["loop"], states["truncation"]) == ("limited", "limited")


ASKED = json.dumps([{"role": "user", "content": "Where is my kettle?"}])
SAID = json.dumps({"role": "assistant", "content": "It is on its way."})


def test_the_mapping_that_it_prints_for_all_agents_reads_their_content(tmp_path):
    shop = request(
        span("ask", CHAT | {"acme.history": ASKED, 'acme."said"': SAID}),
        span("search", TOOL | {"acme.toolArgs": '{"q": "kettle"}', "acme.返回.reply_text": "[]"}, number=2),
    )
    bank = request(
        span("search", TOOL | {"tool.input": "kettle", "bank.rows": '[{"id": 1}]'}, trace_id=b"b" * 16),
        resource={"service.name": "bank"},
    )
    (tmp_path / "spans.pb").write_bytes(shop.SerializeToString() + bank.SerializeToString())
    command = [sys.executable, "-m", "spanwatch", "doctor", tmp_path / "spans.pb"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "acme.history looks like a model's messages" in printed
    pasted = printed[printed.index("\n[mapping]\n") :]
    mapping = Mapping(**tomllib.loads(pasted)["mapping"])
    model, search, rows = steps_of(shop, mapping) + steps_of(bank, mapping)
    assert model.dialogue.reply and model.dialogue.observation and search.arguments and search.empty and rows.result
    (tmp_path / "settings.toml").write_text(pasted)
    after = subprocess.run([*command, "--config", tmp_path / "settings.toml"], capture_output=True, text=True)
    assert after.returncode == 0 and "not read" not in after.stdout and "not on the spans" not in after.stdout


@pytest.mark.parametrize(
    "attributes",
    [
        TOOL | {"acme.result_size": 120, "acme.result": "[REDACTED]", "acme.output.type": "text", "acme.output": True},
        TOOL | {"tool.input": "kettle", "acme.json_schema": '{"type": "object"}'},
        CHAT | {"acme.history": ASKED[:-5], "acme.tools": '[{"name": "search"}]', "acme.response": "ok"},
    ],
)
def test_what_only_describes_content_or_cannot_be_read_gets_no_mapping(attributes):
    assert step_of(attributes).unread is None
