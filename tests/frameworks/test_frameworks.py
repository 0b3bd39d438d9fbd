"""Real agents on each framework, each in an environment of its own: pytest -m slow tests/frameworks"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.docs import ROOT, page_text
from tests.frameworks.stopping import DRIVE, PATIENT, check_stopping, hinted, model_environment, set_up_code
from tests.support.model import Model

pytestmark = pytest.mark.slow

# The heading in docs/guides/connect/frameworks.md: the file in requirements/, and the module in agents/.
FRAMEWORKS = {
    "Pydantic AI": ("pydantic_ai", "with_pydantic_ai"),
    "OpenAI Agents SDK": ("openai_agents", "with_openai_agents"),
    "LangGraph with OpenInference": ("langgraph_openinference", "with_langgraph"),
    "LangGraph with OpenLLMetry": ("langgraph_openllmetry", "with_langgraph"),
    "Strands": ("strands", "with_strands"),
    "Google ADK": ("google_adk", "with_google_adk"),
    "smolagents": ("smolagents", "with_smolagents"),
    "Microsoft Agent Framework": ("agent_framework", "with_agent_framework"),
    "OpenAI client": ("openai_client", "with_openai_client"),
}
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spanwatch" / "frameworks"


def environment(name: str) -> Path:
    """A Python with the framework, which is kept between runs, and with spanwatch-agent as it is now."""
    requirements = Path(__file__).parent / "requirements" / f"{name}.txt"
    key = hashlib.sha256(requirements.read_bytes() + f"{sys.version}{ROOT}".encode()).hexdigest()[:12]
    python = CACHE / f"{name}-{key}" / "bin" / "python"
    if not python.exists():
        venv.create(python.parents[1], symlinks=True)
    if uv := shutil.which("uv"):
        install = [uv, "pip", "install", "--python", python, "--reinstall-package", "spanwatch-agent"]
    else:
        install = [sys.executable, "-m", "pip", "--python", python, "install"]  # it reinstalls a folder each time
    subprocess.run([*install, "--quiet", "-r", requirements, ROOT / "packages" / "spanwatch-agent"], check=True)
    return python


@pytest.mark.parametrize("heading", FRAMEWORKS)
def test_a_looping_agent_is_stopped_beside_a_healthy_one(heading, serve):
    requirements, module = FRAMEWORKS[heading]
    late = check_stopping(
        environment(requirements), module, heading, serve(config=PATIENT), "async", "sync", "streamed"
    )
    assert max(late.values()) <= 1
    print(f"{heading}: model calls after the span that drew the kill: {late}")


@pytest.mark.parametrize("heading", ["LangGraph with OpenInference", "LangGraph with OpenLLMetry"])
def test_graphs_of_other_shapes_are_left_whole(heading, serve):
    python = environment(FRAMEWORKS[heading][0])
    with Model() as model:
        command = [python, DRIVE.with_name("langgraph_shapes.py"), set_up_code(heading), serve().url]
        done = subprocess.run(command, env=model_environment(model), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "LangGraph thread failed" not in done.stderr, done.stdout + done.stderr
    for task in ("TASK-between-invoked", "TASK-between-awaited"):
        assert hinted(model, task, "Try another way.") == [False, True, False]
        assert model.models[task] == ["gpt-4o-mini", "gpt-4o", "gpt-4o"]


@pytest.mark.parametrize("heading", FRAMEWORKS)
def test_the_agent_turns_hints_on_as_the_manual_says(heading):
    page = page_text("guides/connect/frameworks.md")
    line = re.search(rf"^\| {heading.partition(' with ')[0]}.*? \| `(.*?)` \|$", page, re.MULTILINE)[1]
    assert line in DRIVE.with_name(f"{FRAMEWORKS[heading][1]}.py").read_text().replace("(stronger)", "()")
