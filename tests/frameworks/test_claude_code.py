"""The real Claude Code from npm, set up as the manual says, against a scripted model."""

import json
import os
import re
import subprocess
import uuid
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.docs import blocks
from tests.frameworks.test_frameworks import CACHE, environment
from tests.support.programs import free_port, require
from tests.support.provider import APIS, CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, Call, Provider, Reply, Request
from tests.support.runs import details, hint_of, runs_where, stopped_kill
from tests.support.server import Server
from tests.support.waiting import until

pytestmark = pytest.mark.slow

VERSION = "2.1.358"
TOKENS = '[server.tokens]\nagent = "AGENT_TOKEN"\noperator = "for-people"\n'
QUIET = dict.fromkeys(
    ["DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER", "DISABLE_ERROR_REPORTING", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"],
    "1",
)
ANSWER = "All done."
LOOP = 20


def bash(command: str) -> list[Call]:
    return [Call("Bash", {"command": command})]


def delegate(task: str, background: bool = False) -> Call:
    fields = {"description": "Look", "prompt": task, "subagent_type": "general-purpose"}
    return Call("Agent", fields | {"run_in_background": background})


class Claude:
    """One session in a scratch home. The model answers the latest TASK-NAME of a prompt from `scripts`, in turn."""

    def __init__(self, programs: list[Path], home: Path, url: str) -> None:
        self.session, self.project = str(uuid.uuid4()), home / "project"
        self.project.mkdir(parents=True)
        for page in range(LOOP):
            (self.project / f"{page}.txt").write_text(f"Page {page} tells how the kettle is packed and sent. " * 10)
        [settings] = map(json.loads, blocks("guides/connect/claude-code.md", "json"))
        settings["env"]["SPANWATCH_URL"] = url
        (home / ".claude").mkdir()
        (home / ".claude" / "settings.json").write_text(json.dumps(settings))
        self.scripts: dict[str, list[Reply | Callable[[], Reply]]] = {}
        self.calls: Counter[str] = Counter()
        self.provider = Provider(self._reply)
        self.environment = QUIET | {
            "PATH": os.pathsep.join([*map(str, programs), os.environ["PATH"]]),
            "HOME": str(home),
            "CLAUDE_CODE_TMPDIR": str(home),
            "ANTHROPIC_BASE_URL": self.provider.url,
            "ANTHROPIC_API_KEY": "none",
        }
        self._begun = False

    def _reply(self, request: Request) -> Reply:
        prompts = [message for message in request.body["messages"] if message["role"] == "user"]
        task = re.findall(r"TASK-(\w+)", json.dumps(prompts))[-1]
        self.calls[task] += 1
        reply = self.scripts[task].pop(0) if self.scripts.get(task) else ANSWER
        return reply() if callable(reply) else reply

    def ask(self, task: str, *options: str) -> dict:
        session = ["--resume" if self._begun else "--session-id", self.session]
        self._begun = True
        command = ["claude", "-p", f"TASK-{task}", "--output-format", "json", "--permission-mode", "default"]
        done = subprocess.run(
            [*command, *session, *options],
            cwd=self.project,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=240,
        )
        assert done.returncode == 0, done
        return json.loads(done.stdout)

    def runs(self, server: Server, count: int = 1, **totals: int) -> list[dict]:
        return runs_where(server, f"session={self.session}", count, **totals)


@pytest.fixture(scope="module")
def programs() -> list[Path]:
    folder = CACHE / f"claude-code-{VERSION}"
    package = f"@anthropic-ai/claude-code@{VERSION}"
    subprocess.run([require("npm"), "install", "--no-audit", "--no-fund", "--prefix", folder, package], check=True)
    return [folder / "node_modules" / ".bin", environment("claude_code").parent]


@pytest.fixture
def server(serve, request):
    server = serve(config=TOKENS + getattr(request, "param", ""))
    server.token = "for-people"
    return server


@pytest.fixture
def claude(programs, server, tmp_path):
    claude = Claude(programs, tmp_path / "home", server.url)
    with claude.provider:
        yield claude


def calls_after(claude: Claude, kill: dict) -> int:
    return sum(request.time > kill["time"] for request in claude.provider.requests)


def test_a_healthy_session_finishes_and_is_counted_once(claude, server):
    together = [*bash("cat 0.txt"), *bash("ls missing")]
    denied = bash("touch new.txt")
    claude.scripts["work"] = [together, denied, *(bash(f"cat {page}.txt") for page in range(1, 7))]
    assert claude.ask("work")["result"] == ANSWER
    [run] = claude.runs(server, llm_calls=9, tool_calls=9, tool_errors=2, input_tokens=9 * INPUT_TOKENS)
    assert (run["cached_input_tokens"], run["output_tokens"]) == (9 * CACHED_TOKENS, 9 * OUTPUT_TOKENS)
    assert run["agent"] == "claude-code"
    until(lambda: details(server, run)["run"]["status"] == "finished")
    assert server.signal(run["trace_id"]) is None
    assert not list(Path(claude.environment["HOME"], ".cache", "spanwatch", "claude-code").iterdir())


@pytest.mark.parametrize("command", ["cat 0.txt", "ls missing", "touch new.txt"], ids=["result", "failure", "denial"])
def test_a_loop_is_steered_and_stopped_and_the_next_prompt_goes_on(claude, server, command):
    claude.scripts = {"loop": [bash(command)] * LOOP, "next": [bash("cat 1.txt")]}
    assert claude.ask("loop")["terminal_reason"] == "hook_stopped"
    [run] = claude.runs(server, llm_calls=claude.calls["loop"])
    kill = stopped_kill(server, run)
    assert kill["detector"] == "loop" and calls_after(claude, kill) <= 1 and claude.calls["loop"] <= 9
    assert claude.provider.requests[-1].text.count(json.dumps(hint_of(server, run))[1:-1]) == 1
    print(f"{claude.calls['loop']} model calls, {calls_after(claude, kill)} after the kill")

    assert claude.ask("next")["result"] == ANSWER
    assert claude.runs(server, 2, llm_calls=claude.calls.total())[1]["llm_calls"] == 2


def test_a_loop_is_stopped_without_a_transcript(claude, server):
    claude.scripts["loop"] = [bash("cat 0.txt")] * LOOP
    assert claude.ask("loop", "--no-session-persistence")["terminal_reason"] == "hook_stopped"
    assert calls_after(claude, stopped_kill(server, *claude.runs(server))) <= 1


def test_a_kill_during_a_model_call_keeps_its_tool_from_running(claude, server):
    def killed_meanwhile() -> Reply:
        [run] = claude.runs(server)
        assert server.cli("kill", "--session", claude.session, "--reason", "by hand").returncode == 0
        assert server.signal(run["trace_id"], wait=30)
        return bash("touch new.txt")

    claude.scripts["work"] = [bash("cat 0.txt"), killed_meanwhile, bash("cat 1.txt")]
    assert claude.ask("work", "--allowedTools", "Bash(touch:*)")["terminal_reason"] == "hook_stopped"
    assert claude.calls["work"] == 2 and not (claude.project / "new.txt").exists()
    assert stopped_kill(server, *claude.runs(server, llm_calls=2))["detector"] == "operator"

    assert claude.ask("next")["result"] == ANSWER
    history = claude.provider.requests[-1].text
    assert history.count('"type": "tool_use"') == history.count('"type": "tool_result"') == 2


def test_sub_agents_that_read_the_same_file_are_no_loop(claude, server):
    claude.scripts = {f"sub{n}": [bash("cat 0.txt"), bash(f"cat {n}.txt")] for n in range(1, 7)}
    claude.scripts["work"] = [[delegate(f"TASK-sub{n}") for n in range(1, 7)]]
    assert claude.ask("work")["result"] == ANSWER
    [run] = claude.runs(server, llm_calls=claude.calls.total(), tool_calls=18)
    assert server.signal(run["trace_id"]) is None


@pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
def test_a_looping_sub_agent_stops_the_whole_run(claude, server, background):
    again = [delegate("TASK-loop", background)]
    claude.scripts = {
        "loop": [bash("cat 0.txt")] * LOOP,
        "work": [again, "I will wait." if background else again, again],
    }
    claude.ask("work")
    [run] = claude.runs(server, llm_calls=claude.calls.total())
    assert calls_after(claude, stopped_kill(server, run)) <= 1
    assert claude.calls["work"] == 1 + background


@pytest.mark.parametrize(
    "server", ['[[detectors.budget.periods]]\nperiod = "day"\nper = "user"\ntokens = 1500'], indirect=True
)
def test_a_spent_budget_refuses_the_next_prompt(claude, server):
    claude.environment["SPANWATCH_DIMENSIONS"] = "user=ana"
    claude.scripts["work"] = [bash(f"cat {page}.txt") for page in range(LOOP)]
    assert claude.ask("work")["terminal_reason"] == "hook_stopped"
    assert "Stopped by spanwatch (budget)" in claude.ask("next")["result"]
    assert claude.calls["next"] == 0
    assert stopped_kill(server, claude.runs(server, 2)[1])["detector"] == "budget"

    claude.environment["SPANWATCH_DIMENSIONS"] = "user=bo"
    assert claude.ask("next")["result"] == ANSWER


ADVICE = {"type": "advisor_message", "model": "claude-opus-5", "input_tokens": 40_000, "output_tokens": 1500}
SEARCHED = {"input_tokens": 50_000, "output_tokens": 900, "server_tool_use": {"web_search_requests": 3}}
SEARCH = [Call("WebSearch", {"query": "TASK-work kettles"})]
# Each reply, with what its usage has besides the usual.
COSTS = {
    "web_search": [(SEARCH, {}), ("Kettles are sold here.", SEARCHED)],
    "compaction": [
        *((bash(f"cat {page}.txt"), {"input_tokens": sent}) for page, sent in enumerate([5000, 5000, 990_000])),
        ("<summary>TASK-work went on.</summary>", {"input_tokens": 180_000, "output_tokens": 3000}),
    ],
    "advisor": [(bash("cat 0.txt"), {"iterations": [{"type": "message", "input_tokens": 600}, ADVICE]})],
    "fast_mode": [(bash("cat 0.txt"), {"speed": "fast"}), (ANSWER, {"speed": "fast"})],
}


@pytest.mark.parametrize("case", COSTS)
def test_the_cost_is_claude_codes_own_total_also_when_resumed(claude, server, monkeypatch, case):
    whole, stream = APIS["/v1/messages"]
    usages: list[dict] = []

    def with_usage(response: dict) -> list[str]:
        ending = {"type": "message_delta", "delta": {"stop_reason": response["stop_reason"]}}
        last = json.dumps(ending | {"usage": response["usage"] | (usages.pop(0) if usages else {})})
        *opening, _, stop = stream(response)
        return [*opening, f"event: message_delta\ndata: {last}\n\n", stop]

    monkeypatch.setitem(APIS, "/v1/messages", (whole, with_usage))
    for prompts in (1, 2):
        claude.scripts["work"], usages[:] = map(list, zip(*COSTS[case], strict=True))
        own = claude.ask("work", "--allowedTools", "WebSearch")["total_cost_usd"]
        until(lambda: sum(run["cost_usd"] or 0 for run in claude.runs(server, prompts)) == pytest.approx(own))  # noqa: B023
        print(case, own, [run["cost_usd"] for run in claude.runs(server, prompts)])


def test_it_finishes_with_no_server(programs, tmp_path):
    claude = Claude(programs, tmp_path / "home", f"http://127.0.0.1:{free_port()}")
    claude.scripts["work"] = [bash("cat 0.txt")] * 8
    with claude.provider:
        assert claude.ask("work")["result"] == ANSWER
    assert claude.calls["work"] == 9
