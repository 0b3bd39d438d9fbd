"""The check that each framework's agent goes through. It runs in agents/drive.py, and is judged here."""

import json
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path

from spanwatch.protocol.stamps import HINT_PREFIX
from tests.docs import page_text
from tests.support.model import ANSWER, LOOP_CALLS, Model
from tests.support.runs import hint_of
from tests.support.server import Server
from tests.support.waiting import until

DRIVE = Path(__file__).parent / "agents" / "drive.py"
COMPLAINTS = "spanwatch killed|block had ended|LangGraph.* failed|never retrieved|Failed to detach|ended span"
PATIENT = "[detectors.loop]\nkill_at = 15"  # the default, which other tests lower
# No framework may call home.
QUIET = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
    "TRACELOOP_TELEMETRY": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}


def set_up_code(heading: str) -> str:
    """The first Python block under that heading of the manual."""
    page = page_text("guides/connect/frameworks.md")
    found = re.search(rf"^#+ {re.escape(heading)}\n(?:(?!^#).)*?^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert found, f"docs/guides/connect/frameworks.md shows no set-up for {heading}"
    return found[1]


def model_environment(model: Model) -> dict[str, str]:
    return os.environ | QUIET | {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "none", "MODEL_URL": model.url}


def check_stopping(
    python: Path | str, module: str, heading: str, server: Server, *ways: str, **connect: str
) -> dict[str, int]:
    """Returns how many model calls the looping agent made after the span that drew its kill, for each way."""
    with Model() as model:
        options = json.dumps({"url": server.url} | connect)
        command = [python, DRIVE, module, set_up_code(heading), options, server.url, *ways]
        done = subprocess.run(command, env=model_environment(model), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert not re.search(COMPLAINTS, done.stderr), done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    runs, ended, tools = seen["runs"], seen["ended"], defaultdict(list, seen["finished_tools"])
    calls = {task: model.calls[f"TASK-{task}"] for task in runs}
    late = {}
    for way in [way for way in ways if f"loop-{way}" in runs]:
        healthy, loop, slow, between = (f"{script}-{way}" for script in ("healthy", "loop", "slow", "between"))
        assert (runs[healthy].get("answer"), len(calls[healthy])) == (ANSWER, 4)
        assert server.signal(runs[healthy]["trace_id"]) is None

        assert runs[loop].get("killed_by") == "loop"
        findings = stored_run(server, runs[loop]["trace_id"])["findings"]
        [drew] = [finding["span_id"] for finding in findings if finding["id"] == runs[loop]["signal_id"]]
        late[way] = sum(start > ended[drew]["end"] for start in calls[loop])
        assert len(calls[loop]) < LOOP_CALLS
        check_hints(module, model, server, loop, runs[loop])
        assert not any(hinted(model, f"TASK-{healthy}")) and set(model.models[f"TASK-{healthy}"]) == {"gpt-4o-mini"}

        # The second model call passes the budget.
        assert runs[f"budget-{way}"].get("killed_by") == "budget"
        assert len(calls[f"budget-{way}"]) in (2, 3)

        # Killed during a tool, which finishes; and just before a tool, which does not start.
        assert (runs[slow].get("killed_by"), len(calls[slow]), len(tools[slow])) == ("operator", 1, 1)
        assert (runs[between].get("killed_by"), len(calls[between]), len(tools[between])) == ("operator", 1, 0)
        if way != "sync":  # killed during a model call that would never have returned
            assert runs[f"hang-{way}"].get("killed_by") == "operator"
        for script in ("loop", "budget"):  # what a kill cuts short is nobody's failure
            steps = stored_run(server, runs[f"{script}-{way}"]["trace_id"])["steps"]
            assert not [step for step in steps if step["kind"] in ("model", "tool") and "failed" in step["flags"]]

    assert late
    for task, started in seen["started_tools"].items():
        assert task.startswith("among") or sorted(started) == sorted(tools[task])
    for task in runs:
        if task.startswith("next-"):
            check_next_turn(task, runs, tools, model, server)
    assert seen["open"] == []
    marked = {span["trace_id"] for span in ended.values() if span["killed"]}
    assert marked == {run["trace_id"] for run in runs.values() if "killed_by" in run}
    return late


def hinted(model: Model, task: str, hint: str = "") -> list[bool]:
    """Which of the task's prompts end with the hint."""
    return [json.dumps(HINT_PREFIX + hint)[1:-1] in json.dumps(prompt[-1]) for prompt in model.prompts[task]]


def check_hints(module: str, model: Model, server: Server, task: str, run: dict) -> None:
    """The model gets the hint once, and the server hears of that. LangGraph's agent has a fallback model too."""
    shown = hinted(model, f"TASK-{task}", hint_of(server, run))
    assert shown.count(True) == 1, model.prompts[f"TASK-{task}"][-1]
    if module == "with_langgraph":
        assert model.models[f"TASK-{task}"] == ["gpt-4o-mini"] * shown.index(True) + ["gpt-4o"] * (
            len(shown) - shown.index(True)
        )

    def taken() -> bool:
        entries = server.get("/api/audit").json()["entries"]
        return any((entry["trace_id"], entry["outcome"]) == (run["trace_id"], "taken") for entry in entries)

    until(taken)


def check_next_turn(task: str, runs: dict, tools: dict, model: Model, server: Server) -> None:
    """It is answered, draws no finding, runs no tool of the stopped turn, and is shown what those that ran returned."""
    assert (runs[task].get("answer"), tools[task]) == (ANSWER, ["teapot"]), runs[task]
    assert server.signal(runs[task]["trace_id"]) is None
    stopped = task.removeprefix("next-").replace("_", "-")
    assert "killed_by" in runs[stopped]
    if stopped.startswith("among") or (stopped.startswith("together") and len(tools[stopped]) < 3):
        return  # a framework gives up a whole batch of tools when one of them is refused
    replies = [str(message["content"]) for message in model.prompts[f"TASK-{task}"][0] if message["role"] == "tool"]
    assert sorted(re.findall(r"matches ([\w ]+)\.", "".join(replies))) == sorted(tools[stopped]), stopped


def stored_run(server: Server, trace_id: str) -> dict:
    """The run as history has it, once its kill has a receipt that says it stopped."""

    def stopped() -> dict | None:
        answer = server.get(f"/api/runs/{trace_id}")
        run = answer.json() if answer.status == 200 else None
        return run if run and run["findings"] and any(kill["status"] == "stopped" for kill in run["kills"]) else None

    return until(stopped)
