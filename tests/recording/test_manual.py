"""The examples in docs/guides/recording.md."""

import json
import os
import re
import subprocess
import sys
import tomllib

import msgspec
import pytest

from benchmarks import recording as benchmark
from spanwatch.agent import RecordOptions
from spanwatch.protocol.flag import Flag
from spanwatch.recording.transcript import RecordedMessage
from spanwatch.settings import Settings
from spanwatch.settings.recording import RecordingSettings
from tests.docs import blocks, page_text
from tests.recording.making import served_lines
from tests.recording.test_masking import outline
from tests.support.waiting import until

PAGE = page_text("guides/recording.md")
LOOPING_AGENT = """
import time
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from spanwatch.agent import RunKilled

def model(messages, info):
    time.sleep(0.1)
    return ModelResponse(parts=[ToolCallPart("search", {"q": "refund"})])

def search(q: str) -> list[str]:
    return ["Refunds within 30 days."]

Agent.instrument_all()
try:
    with watch.run() as run:
        Agent(FunctionModel(model), tools=[search]).run_sync("I am Ann Lee, EMP-4471, at ann@example.com.")
except RunKilled:
    print(run.trace_id)
"""


@pytest.mark.parametrize(
    ("example", "question"),
    list(
        zip(
            blocks("guides/recording.md", "python")[:2],
            [r"I am Ann Lee, EMP-4471, at \[email \w+\]\.", r"I am \[name\], \[masked \w+\], at \[email \w+\]\."],
            strict=True,
        )
    ),
    ids=["plain", "masking"],
)
def test_a_real_frameworks_killed_run_is_recorded(serve, example: str, question: str) -> None:
    server = serve()
    program = example.replace("http://127.0.0.1:4318", server.url) + LOOPING_AGENT
    trace_id = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120).strip()

    (role, text), *turns = until(lambda: served_lines(server, trace_id))
    assert role == "user" and re.fullmatch(question, text)
    assert turns[:6] == [("call", '{"q": "refund"}'), ("result", '["Refunds within 30 days."]')] * 3


def test_a_part_of_ones_own_is_taken_and_read_back(serve) -> None:
    server, (flag, part) = serve(), blocks("guides/connect/protocol.md#recordings", "json")
    trace_id = msgspec.json.decode(flag, type=Flag).trace_id
    assert server.post("/v1/recordings", json.loads(part)).status == 204

    [command] = blocks("guides/recording.md#reading-a-recording", "sh")
    command = command.replace("127.0.0.1:4318", server.http)
    answer = json.loads(subprocess.check_output(["sh", "-c", command], env=os.environ | {"TRACE_ID": trace_id}))
    assert [message["text"] for message in answer["messages"]] == ["kettle", "[]"]


def test_the_settings_load_and_every_key_is_described(monkeypatch) -> None:
    monkeypatch.setenv("CONTENT_TOKEN", "hush")
    settings = Settings.model_validate(tomllib.loads("".join(blocks("guides/recording.md", "toml")[:2])))
    assert settings.recording.otlp and settings.server.tokens.holder_of("hush").role == "content"
    reference = "".join(page_text(f"reference/{name}.md") for name in ("settings", "python", "api"))
    keys = [*RecordingSettings.model_fields, *RecordOptions.__dataclass_fields__, *RecordedMessage.__struct_fields__]
    assert [key for key in keys if f"`{key}`" not in reference] == []


def test_the_example_of_masking() -> None:
    before, after = re.search(r"The message `(.*?)` is sent as `(.*?)`", PAGE).groups()
    assert outline(before) == re.sub(r"\[(\w+) \w+\]", r"<\1>", after)


@pytest.mark.slow
def test_the_benchmark_runs(capsys) -> None:
    benchmark.main(size=100, repeats=1)
    assert "| one run of 100 turns |" in capsys.readouterr().out
