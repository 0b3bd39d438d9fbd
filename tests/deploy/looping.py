"""An agent that makes the same call again and again."""

import pytest

from spanwatch.agent import RunKilled
from tests.support.waiting import until

MODEL = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 900}
TOOL = {
    "gen_ai.operation.name": "execute_tool",
    "gen_ai.tool.name": "search",
    "gen_ai.tool.call.arguments": '{"query": "kettle"}',
    "gen_ai.tool.call.result": '["One kettle is in stock."]',
}


def turn(provider):
    tracer = provider.get_tracer("agent")
    tracer.start_span("chat", attributes=MODEL).end()
    tracer.start_span("execute_tool search", attributes=TOOL).end()


def assert_killed(watch, provider):
    with watch, pytest.raises(RunKilled, match="search"), watch.run("find"):
        until(lambda: turn(provider), what="the kill")
