"""The README and the pages on settings and operations."""

import re
import subprocess
import sys
import tomllib

import pytest

from spanwatch.engine.context import Context
from spanwatch.settings import FuseSettings, KafkaSettings, Limits, RunSettings, ServerSettings, Settings
from tests.docs import ROOT, blocks

READMES = ["README.md", "README.zh-CN.md"]
PAGES = [*(ROOT / name for name in READMES), *sorted((ROOT / "docs").glob("*.md"))]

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
    assert blocks(readme, "yaml") == blocks("litellm.md", "yaml")[:1]  # which a real proxy is tested with
    program = AGENT + example.replace("http://127.0.0.1:4318", serve().url)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "search" in done.stdout


@pytest.mark.parametrize("example", blocks("settings.md", "toml") + blocks("managed-kafka.md", "toml"))
def test_the_settings_examples_load(example, monkeypatch):
    monkeypatch.setenv("KAFKA_PASSWORD", "hush")
    settings = Settings.model_validate(tomllib.loads(example))
    assert Context(settings).plugins
    assert settings != Settings()


@pytest.mark.parametrize("section", [Settings, ServerSettings, KafkaSettings, RunSettings, FuseSettings, Limits])
def test_every_key_is_in_the_manual(section):
    text = (ROOT / "docs/settings.md").read_text() + (ROOT / "docs/operations.md").read_text()
    assert [key for key in section.model_fields if not re.search(rf"[`\[.\n]{key}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
