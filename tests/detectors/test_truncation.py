import pytest

from spanwatch.detectors.builtin.truncation import Truncation
from spanwatch.testing import Simulation, Trace, detect

CUT_JSON = '{"orders": [{"id": 1, "state": "shipped"}, {"id": 2, "sta'


def rated(trace):
    return [(f.action, f.evidence["cut"], f.evidence["risk"]) for f in detect(Truncation, trace)]


def test_a_whole_run_is_quiet():
    assert rated(Trace().turn("search", {"q": "a"}, ["found"]).answer(max_tokens=1024).end()) == []


def test_a_cut_answer_notifies_before_the_run_ends():
    [finding] = Simulation(Truncation).play(Trace().model(finish="length", output_tokens=256))
    assert finding.action == "notify"
    assert finding.summary == "The output of gpt-4o was cut off at its limit after 256 tokens."


def test_output_that_fills_its_limit_was_cut_whatever_it_says():
    [finding] = detect(Truncation, Trace().answer(output_tokens=1024, max_tokens=1024).end())
    assert finding.action == "notify"
    assert "although it reported a normal stop" in finding.summary


def test_a_limit_of_a_few_tokens_is_deliberate():
    trace = Trace().model(finish="length", output_tokens=1, max_tokens=1).tool("route", {"to": "a"}, "ok").end()
    assert rated(trace) == [("record", "output", "low")]


def test_running_a_tool_on_cut_output_escalates():
    trace = Trace().model(finish="length").tool("write_file", {"text": "half"}, "written").end()
    assert rated(trace) == [("notify", "output", "medium"), ("notify", "output", "high")]


@pytest.mark.parametrize(
    "recover",
    [lambda trace: trace.tool("write_file", "{", "invalid JSON", failed=True), lambda trace: trace],
    ids=["the call is refused", "the model is asked again"],
)
def test_cut_output_that_nothing_is_built_on_does_not_escalate(recover):
    trace = recover(Trace().model(finish="length")).turn("write_file", {"text": "all"}, "written").end()
    assert rated(trace) == [("notify", "output", "medium")]


def test_a_tool_that_started_before_the_cut_was_not_built_on_it():
    trace = Trace().model(finish="length").wait(-0.5).tool("other_branch", {}, "ok", seconds=2)
    assert rated(trace) == [("notify", "output", "medium")]


def test_cut_arguments_are_a_greater_risk_if_the_tool_took_them():
    assert rated(Trace().turn("save", CUT_JSON, "bad JSON", failed=True).end()) == [("record", "arguments", "low")]
    assert rated(Trace().turn("save", CUT_JSON, "saved").end()) == [("notify", "arguments", "high")]


def test_arguments_that_the_tracer_cut_are_no_finding():
    assert rated(Trace().turn("save", ('{"text": "' + "a" * 5000)[:4096], "saved").end()) == []


@pytest.mark.parametrize(
    ("model", "tokens", "characters", "cut"),
    [
        ("llama3.1", 2048, 120_000, True),
        ("llama3.1", 3500, 120_000, True),
        ("llama3.1", 4095, 30_000, True),
        ("llama3.1", 3500, 26_000, False),  # dense, but at no context size
        ("llama3.1", 30_000, 120_000, False),
        ("llama3.1", 12, 120_000, False),  # the rest was cached
        ("claude-sonnet-4-5", 2048, 120_000, False),
        ("llama3.1", None, 120_000, False),
    ],
)
def test_a_prompt_that_the_server_cut(model, tokens, characters, cut):
    trace = Trace().answer(model, input_tokens=tokens, prompt="word " * (characters // 5)).end()
    assert rated(trace) == [("notify", "input", "high")] * cut


def test_answering_from_a_cut_result_notifies():
    trace = Trace().turn("list_orders", {}, CUT_JSON).answer().end()
    assert rated(trace) == [("record", "result", "low"), ("notify", "result", "high")]


def test_a_cut_result_is_only_recorded_if_the_agent_reads_on_or_never_answers():
    reads_on = Trace().turn("list_orders", {}, CUT_JSON).turn("get_order", {"id": 2}, {"state": "lost"}).answer().end()
    gives_up = Trace().turn("list_orders", {}, CUT_JSON).end(failed=True)
    assert rated(reads_on) == rated(gives_up) == [("record", "result", "low")]


def test_a_grave_cut_is_reported_after_a_milder_one_with_another_cause():
    trace = Trace().model(finish="length").model().tool("write_file", CUT_JSON, "ok")
    trace.turn("list_orders", {}, CUT_JSON).answer().end()
    notified = [(cut, risk) for action, cut, risk in rated(trace) if action == "notify"]
    assert notified == [("output", "medium"), ("arguments", "high"), ("result", "high")]
