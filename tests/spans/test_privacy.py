"""Extractors, and what leaves the agent."""

import subprocess
import sys

import pytest
from prometheus_client import REGISTRY

from spanwatch.spans.privacy import Redactor
from tests.spans.otlp import CHAT, TOOL, reduced, request, span, step_of


@pytest.mark.parametrize(
    "name",
    ["GET /users/hunter2", "https://shop.test/?key=hunter2", "/hunter2", "get hunter2", "SELECT 1 WHERE x = 'hunter2'"],
)
@pytest.mark.parametrize("attributes", [{}, CHAT, TOOL])
def test_nothing_is_sent_that_was_not_asked_for(name, attributes):
    secret = "my password is hunter2"
    keys = ["url.full", "db.query.text", "input.value", "output.value", "error.message", "note", "hunter2"]
    events = [("exception", {"exception.message": secret, "exception.type": f"Oops: {secret}"}), (secret, {})]
    one = span(name, attributes | dict.fromkeys(keys, secret), events=events, error=secret)
    message = request(one, resource={"process.command_line": secret})
    assert b"hunter2" not in reduced(message, Redactor()).SerializeToString()


def test_a_task_named_by_its_prompt_keeps_one_word():
    assert step_of({"traceloop.span.kind": "task"}, "Refund the order of Ann Smith.task").name == "Refund"


def test_extractors_see_unwrapped_content():
    def amount(span):
        return span.arguments["amount"] if span.name == "search" else None

    def outcome(span):
        return {"paid": span.result == "paid", "region": span.attributes["region"], "note": "x" * 999, "none": None}

    attributes = {
        "traceloop.span.kind": "tool",
        "traceloop.entity.input": '{"input_str": "", "inputs": {"amount": 12.5}}',
        "traceloop.entity.output": '{"output": "paid", "kwargs": {}}',
        "region": "eu",
    }
    step = step_of(TOOL | attributes, extractors=[amount, outcome])
    assert step.features == {"amount": 12.5, "paid": True, "region": "eu", "note": "x" * 200}


def test_a_bad_extractor_is_counted_and_skipped():
    def raises(span):
        span.attributes["x"] = 1

    def too_big(span):
        return 2**70

    def flood(span):
        return {f"f{n}": n for n in range(1000)}

    assert len(step_of(TOOL, extractors=[raises, too_big, flood]).features) == 32
    for name in ("raises", "too_big"):
        assert REGISTRY.get_sample_value("spanwatch_extractor_errors_total", {"extractor": name}) == 2


@pytest.mark.parametrize(
    ("name", "attributes", "kind"),
    [
        ("x", CHAT, "model"),
        ("x", TOOL | {"gen_ai.response.finish_reasons": ["unhashable"]}, "tool"),
        ("execute_tool search", None, "tool"),
        ("ChatOpenAI", {}, "model"),
        ("ChatOpenAI.chat", {}, "model"),
        ("generate_content gemini-2.5-pro", {}, "model"),
        ("ChatPromptTemplate", {}, "other"),
        ("GET /", {"http.request.method": "GET"}, "other"),
    ],
)
def test_kind_at_start(name, attributes, kind):
    assert Redactor().kind_at_start(name, attributes) == kind


def test_the_agent_side_imports_nothing_heavy():
    code = "import sys, spanwatch.spans.privacy; print(sorted({'pydantic', 'google', 'grpc'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
