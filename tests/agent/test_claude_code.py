"""The hook, on events and transcripts like those of Claude Code 2.1. tests/frameworks runs the real program."""

import json
import os
import socket
import subprocess
import sys
import tomllib
import uuid
from datetime import UTC, datetime
from http.client import HTTPConnection
from pathlib import Path

import pytest

from spanwatch.agent.claude_code import command, transcript
from spanwatch.agent.claude_code.events import read_event
from tests.docs import ROOT, blocks
from tests.support.runs import details, hint_of, runs_where, stopped_kill
from tests.support.server import Server
from tests.support.waiting import until

PAGE = "The CANARY kettle is packed and sent on the day of the order. " * 8
HOOK = [sys.executable, "-m", "spanwatch.agent", "claude-code"]


class Session:
    def __init__(self, folder: Path) -> None:
        self.id = str(uuid.uuid4())
        self.transcript, self.prompt_id = folder / f"{self.id}.jsonl", ""

    def event(self, name: str, **fields: object) -> bytes:
        common = {"session_id": self.id, "transcript_path": str(self.transcript), "prompt_id": self.prompt_id}
        return json.dumps(common | {"hook_event_name": name} | fields).encode()

    def send(self, name: str, **fields: object) -> dict:
        return command.respond(read_event(self.event(name, **fields)))

    def prompt(self, text: str = "Find my CANARY kettle.") -> dict:
        self.prompt_id = str(uuid.uuid4())
        return self.send("UserPromptSubmit", prompt=text)

    def write(self, message: dict, agent_id: str = "") -> None:
        path = (
            self.transcript.with_suffix("") / "subagents" / f"agent-{agent_id}.jsonl" if agent_id else self.transcript
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            print(json.dumps({"timestamp": datetime.now(UTC).isoformat(), "message": message}), file=file)

    def reply(self, agent_id: str = "", stop_reason: str = "tool_use") -> None:
        """Each block of a reply has a line of its own, and only the last knows the whole output."""
        message = {"id": f"msg_{uuid.uuid4().hex}", "model": "claude-sonnet-4-5", "stop_reason": stop_reason}
        for output in (1, 20):
            usage = {"input_tokens": 500, "cache_read_input_tokens": 400, "cache_creation_input_tokens": 100}
            usage["cache_creation"] = {"ephemeral_1h_input_tokens": 100}
            self.write(message | {"usage": usage | {"output_tokens": output}, "content": [{}]}, agent_id)

    def turn(self, result: object = PAGE, file: str = "CANARY.txt", failed: bool = False, agent_id: str = "") -> dict:
        call = {"tool_name": "Read", "tool_use_id": f"toolu_{uuid.uuid4().hex}", "tool_input": {"file_path": file}}
        self.reply(agent_id)
        if stop := self.send("PreToolUse", agent_id=agent_id, **call):
            return stop
        self.write({"content": [{"tool_use_id": call["tool_use_id"], "content": result, "is_error": failed}]}, agent_id)
        return self.send("PostToolBatch", agent_id=agent_id, tool_calls=[call | {"tool_response": result}])

    def runs(self, server: Server, count: int = 1, **totals: int) -> list[dict]:
        return runs_where(server, f"session={self.id}", count, **totals)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = '[runs]\ngrace_seconds = 0.5\n[server.tokens]\nagent = "for-agents"\noperator = "for-people"'
    server = Server(tmp_path_factory.mktemp("server"), config=config)
    server.token = "for-people"
    yield server.start()
    server.kill()


@pytest.fixture
def session(server, tmp_path, monkeypatch):
    for name, value in {
        "SPANWATCH_URL": server.url,
        "SPANWATCH_TOKEN": "for-agents",
        "XDG_CACHE_HOME": tmp_path,
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(command, "PATIENCE", 60)
    return Session(tmp_path)


def kill(server: Server, run: dict) -> None:
    order = {"verb": "kill", "trace_id": run["trace_id"], "reason": "by hand", "author": "test"}
    assert server.post("/api/commands", order).status < 300
    assert server.signal(run["trace_id"], wait=30, action="kill")


def test_a_prompt_is_a_run_with_its_calls_counted_once(session, server, monkeypatch):
    monkeypatch.setenv("SPANWATCH_SERVICE", "coder")
    monkeypatch.setenv("SPANWATCH_DIMENSIONS", "team=搜索, user=ana")
    monkeypatch.setenv("SPANWATCH_PHRASES", '{"empty": ["the shelf is bare"]}')
    session.reply()  # from before this prompt
    assert session.prompt() == {}
    session.turn()
    session.turn("touch needs approval.", "b", failed=True)
    session.turn([{"type": "text", "text": "The shelf is bare."}], "c")
    session.turn("half of a pair \ud83d", "d")
    with session.transcript.open("a") as file:
        file.write('{"usage": "of a later version"}\nno JSON, "usage"\n')
    session.write({"id": "own", "model": "<synthetic>", "usage": {}})
    session.reply(stop_reason="end_turn")
    assert session.send("Stop") == session.send("SessionEnd") == {}
    [run] = session.runs(server, llm_calls=5, tool_calls=4, tool_errors=1, empty_results=1, input_tokens=5000)
    assert (run["trace_id"], run["agent"], run["output_tokens"]) == (session.prompt_id.replace("-", ""), "coder", 100)
    assert run["dimensions"] == {"team": "搜索", "user": "ana", "session": session.id}
    assert run["cost_usd"] == pytest.approx(5 * (500 * 3 + 400 * 0.3 + 100 * 6 + 20 * 15) / 1e6)
    assert not list((session.transcript.parent / "spanwatch" / "claude-code").iterdir())


@pytest.mark.parametrize("cleared", [False, True])
def test_what_only_the_closing_total_has_goes_to_the_runs_that_searched(session, server, cleared):
    def close(searches: int, replies: int) -> None:
        own = {"inputTokens": 500, "outputTokens": 20, "cacheReadInputTokens": 400, "cacheCreationInputTokens": 100}
        usage = {
            "claude-sonnet-4-5[1m]": {name: replies * amount for name, amount in own.items()},
            "claude-haiku-4-5": {"inputTokens": 10_000 * searches, "webSearchRequests": searches},
        }
        with session.transcript.open("a") as file:
            print(json.dumps({"type": "cost-state", "modelUsage": usage}), file=file)

    close(searches=7, replies=9)  # before it was resumed
    for tool in ("WebSearch", "WebSearch", "Read"):
        session.prompt()
        session.reply()
        session.write({"content": [{"tool_use_id": session.prompt_id}]})
        call = {"tool_name": tool, "tool_use_id": session.prompt_id, "tool_input": {}, "tool_response": PAGE}
        session.send("PostToolBatch", tool_calls=[call])
        session.send("Stop")
    if cleared:
        session.send("SessionEnd", reason="clear")
    close(searches=9, replies=12)
    (Session(session.transcript.parent) if cleared else session).send("SessionEnd")
    reply = (500 * 3 + 400 * 0.3 + 100 * 6 + 20 * 15) / 1e6
    costs = [run["cost_usd"] for run in session.runs(server, 3, llm_calls=5)]
    assert costs == pytest.approx([reply + 0.02, reply + 0.02, reply])


def test_a_fork_is_not_charged_for_the_session_that_it_came_from(session, server):
    session.reply()
    session.prompt()
    session.reply(stop_reason="end_turn")
    with session.transcript.open("a") as file:
        print(json.dumps({"type": "cost-state", "modelUsage": {"claude-sonnet-4-5": {"inputTokens": 9000}}}), file=file)
    session.send("SessionEnd")
    [run] = session.runs(server)
    until(lambda: details(server, run)["run"]["status"] == "finished")
    session.runs(server, llm_calls=1, input_tokens=1000)


def test_a_loop_gets_one_hint_and_a_stop_and_the_next_prompt_goes_on(session, server):
    session.prompt()
    answers = []
    while len(answers) < 20 and "continue" not in (answers[-1] if answers else {}):
        answers.append(session.turn())
        server.signal(session.prompt_id.replace("-", ""), wait=0.1, action="kill")
    [run] = session.runs(server)
    *hints, stop = filter(None, answers)
    assert [hint["hookSpecificOutput"]["additionalContext"] for hint in hints] == [hint_of(server, run)]
    assert stop["continue"] is False and stop["stopReason"].startswith("Stopped by spanwatch (loop): ")
    assert stopped_kill(server, run) and len(answers) <= 9

    assert session.prompt("<task-notification>\n<task-id>a1</task-id>")["decision"] == "block"
    assert session.prompt() == session.turn() == {}
    session.runs(server, 2, llm_calls=len(answers) + 1)


def test_a_kill_denies_the_next_tool_and_keeps_its_reason_from_the_model(session, server):
    session.prompt()
    session.turn()
    kill(server, *session.runs(server))
    stop = session.turn()
    assert stop["hookSpecificOutput"]["permissionDecision"] == "deny" and stop["continue"] is False
    assert "by hand" in stop["stopReason"] and "by hand" not in json.dumps(stop["hookSpecificOutput"])


def test_a_sub_agent_stays_in_the_run_that_started_it(session, server):
    session.prompt()
    session.send("SubagentStart", agent_id="a1", agent_type="Explore")
    session.turn(agent_id="a1")
    session.send("Stop", background_tasks=[{"type": "subagent", "status": "running"}])
    [first] = session.runs(server)
    session.prompt()
    kill(server, first)
    assert session.turn() == {} and session.turn(agent_id="a1")["continue"] is False

    def tree():
        steps = details(server, first)["steps"]
        return len(steps) == 5 and [(step["depth"], step["name"]) for step in steps if step["kind"] != "model"]

    assert until(tree) == [(0, "claude-code"), (1, "Explore"), (2, "Read")]


def test_it_needs_neither_the_first_event_nor_a_transcript(session, server):
    call = {"tool_name": "Bash", "tool_use_id": "toolu_1", "tool_input": {}, "tool_response": "Error: no such file"}
    assert session.send("PostToolBatch", transcript_path=None, tool_calls=[call]) == {}
    assert session.send("SubagentStop", agent_id="never-started") == session.send("Notification") == {}
    session.runs(server, llm_calls=0, tool_calls=1, tool_errors=1)


def test_a_line_that_is_still_being_written_is_read_the_next_time(session):
    session.reply()
    whole = session.transcript.read_bytes()
    session.transcript.write_bytes(whole[:-10])
    offset = transcript.read(session.transcript, 0, ["never_answered"]).offset
    session.transcript.write_bytes(whole)
    [line] = transcript.read(session.transcript, offset).replies.values()
    assert line.message.usage.output_tokens == 20


@pytest.mark.parametrize("fault", ["down", "token"])
def test_an_outage_is_said_once_and_a_later_session_reports_all_that_it_held_up(session, server, monkeypatch, fault):
    def refuse(connection):
        raise ConnectionRefusedError

    with monkeypatch.context() as patch:
        if fault == "down":
            patch.setattr(HTTPConnection, "connect", refuse)
        else:
            patch.setenv("SPANWATCH_TOKEN", "wrong")
        said = session.prompt()["systemMessage"]
        assert "is unavailable" in said and ("check the token" in said) == (fault == "token")
        assert session.turn() == session.send("Stop") == session.prompt() == session.turn() == {}
        session.reply(stop_reason="end_turn")
        session.send("SessionEnd")
    cache = session.transcript.parent / "spanwatch"
    assert not list((cache / "claude-code").iterdir())
    [outbox] = (cache / "outbox").iterdir()
    (outbox / "0-damaged.json").write_text("{")
    Session(session.transcript.parent).prompt()
    session.runs(server, 2, llm_calls=3, tool_calls=2)
    assert not list(outbox.iterdir())


def test_a_server_that_hangs_is_tried_once_and_gets_no_content(session, monkeypatch):
    call = {"tool_name": "Bash", "tool_use_id": "t", "tool_input": {"command": "echo CANARY"}, "tool_response": PAGE}
    event = session.event("PostToolBatch", tool_calls=[call], cwd="/CANARY")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("SPANWATCH_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        first, second = (subprocess.run(HOOK, input=event, capture_output=True, check=True) for _ in range(2))
        assert b"did not answer" in first.stdout and second.stdout == b""
        silent.setblocking(False)
        with silent.accept()[0] as connection, connection.makefile("rb") as stream:
            sent = stream.read()
        with pytest.raises(BlockingIOError):
            silent.accept()
    kept = b"".join(path.read_bytes() for path in Path(os.environ["XDG_CACHE_HOME"]).rglob("*.json"))
    assert b"spanwatch.result" in sent and b"trace_id" in kept and b"CANARY" not in sent + kept


@pytest.mark.parametrize(
    "extra, variables, event, cause",
    [
        ([], {}, b"no JSON", "standard input"),
        ([], {}, b'{"session_id": "s"}', "hook_event_name"),
        (["--url"], {}, None, "usage"),
        ([], {"SPANWATCH_URL": "localhost"}, None, "http://HOST:PORT"),
        ([], {"SPANWATCH_URL": "kafka://127.0.0.1:1"}, None, "http:// or https://"),
        ([], {"SPANWATCH_DIMENSIONS": "ana"}, None, "pairs such as"),
    ],
)
def test_a_mistake_is_named_and_never_blocks(session, extra, variables, event, cause):
    given = event or session.event("PreToolUse")
    done = subprocess.run([*HOOK, *extra], input=given, env=os.environ | variables, capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"")  # 2 would block the tool
    assert cause in done.stderr.decode() and b"Traceback" not in done.stderr


def test_it_starts_without_the_slow_libraries(session):
    call = {"tool_name": "Bash", "tool_use_id": "t", "tool_input": {}, "tool_response": PAGE}
    timed = [sys.executable, "-X", "importtime", *HOOK[1:]]
    done = subprocess.run(
        timed, input=session.event("PostToolBatch", tool_calls=[call]), capture_output=True, check=True
    )
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.decode().splitlines()}
    assert "msgspec" in loaded and not loaded & {"opentelemetry", "asyncio", "google", "pydantic"}


def test_both_distributions_have_the_manuals_command():
    [settings] = map(json.loads, blocks("guides/connect/claude-code.md", "json"))
    assert {group["hooks"][0]["command"] for [group] in settings["hooks"].values()} == {"spanwatch-agent claude-code"}
    for folder in (ROOT, ROOT / "packages" / "spanwatch-agent"):
        scripts = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["scripts"]
        assert scripts["spanwatch-agent"] == "spanwatch.agent.__main__:main"


@pytest.mark.parametrize(
    ("answer", "expected"), [("I found nothing.", ["record"]), ("It is in the shed.", ["notify", "record"])]
)
def test_an_answer_after_an_empty_result_is_read(session, server, answer, expected):
    session.prompt()
    session.turn("No files found")
    message = {"id": "msg_last", "model": "claude-sonnet-4-5", "stop_reason": "end_turn", "usage": {}}
    session.write(message | {"content": [{"type": "text", "text": answer}]})
    session.send("Stop")
    until(lambda: session.runs(server)[0]["status"] == "finished", 30, "the run to close")

    def actions():
        return [finding["action"] for finding in details(server, session.runs(server)[0])["findings"]]

    until(lambda: sorted(actions()) == expected, 30, f"findings with the actions {expected}")
