"""The README and the pages on settings and operations."""

import subprocess
import sys
import tomllib

import pytest

from spanwatch.engine.context import Context
from spanwatch.settings import Settings
from tests.docs import blocks

READMES = ["README.md", "README.zh-CN.md"]

AGENT = """
import time
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models.function import FunctionModel

def model(messages, info):
    time.sleep(0.1)
    return ModelResponse(parts=[ToolCallPart("search", {"q": "refund"})])

def search(q: str) -> list[str]:
    return ["Refunds within 30 days."]

agent = Agent(FunctionModel(model), tools=[search])
"""


@pytest.mark.parametrize("readme", READMES)
def test_the_agent_in_the_readme_is_stopped(readme, serve):
    (example,) = blocks(readme, "python")
    assert (
        blocks(readme, "yaml") == blocks("guides/connect/litellm.md", "yaml")[:1]
    )  # which a real proxy is tested with
    program = AGENT + example.replace("http://127.0.0.1:4318", serve().url)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "search" in done.stdout


@pytest.mark.parametrize(
    "example",
    [
        *blocks("operate/server.md#settings", "toml"),
        *blocks("guides/kills.md#policy", "toml"),
        *blocks("operate/kafka.md", "toml"),
    ],
)
def test_the_settings_examples_load(example, monkeypatch):
    monkeypatch.setenv("KAFKA_PASSWORD", "hush")
    settings = Settings.model_validate(tomllib.loads(example))
    assert Context(settings).plugins
    assert settings != Settings()
