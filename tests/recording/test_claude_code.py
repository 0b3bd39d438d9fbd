"""The hook, recording: first on transcripts like those of Claude Code 2.1, and then under the real program."""

import json
import uuid
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from spanwatch.agent.claude_code import command
from spanwatch.recording.masking import WITHHELD
from tests.agent.test_claude_code import Session
from tests.frameworks.litellm_proxy import Relay
from tests.frameworks.test_claude_code import ANSWER, LOOP, Claude, bash, delegate, programs  # noqa: F401 (a fixture)
from tests.recording.making import served_lines
from tests.support.files import files_with
from tests.support.waiting import until

QUICK = "[runs]\ngrace_seconds = 0.5\n"

pytestmark = pytest.mark.filterwarnings("ignore:subprocess .* is still running")


class Talk(Session):
    """Its transcript has the content too."""

    def ask(self, text: str) -> str:
        """Returns the run's trace id."""
        self.write({"role": "user", "content": text})
        self.prompt(text)
        return self.prompt_id.replace("-", "")

    def say(self, *blocks: dict, stop_reason: str = "tool_use") -> None:
        message = {"id": f"msg_{uuid.uuid4().hex}", "role": "assistant", "model": "claude-sonnet-4-5"}
        for block in blocks:
            self.write(message | {"stop_reason": stop_reason, "usage": {"output_tokens": 9}, "content": [block]})

    def search(self, query: str, result: str) -> None:
        use = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": "Grep", "input": {"pattern": query}}
        self.say({"type": "text", "text": "Looking."}, use)
        self.write({"role": "user", "content": [{"type": "tool_result", "tool_use_id": use["id"], "content": result}]})
        call = {"tool_name": "Grep", "tool_use_id": use["id"], "tool_input": use["input"], "tool_response": result}
        self.send("PostToolBatch", tool_calls=[call])

    def answer(self, text: str) -> None:
        self.say({"type": "text", "text": text}, stop_reason="end_turn")
        self.send("Stop")


def wait_for_errands() -> None:
    def running() -> list[psutil.Process]:
        children = psutil.Process().children()
        return [one for one in children if one.status() != psutil.STATUS_ZOMBIE and "recording" in str(one.cmdline())]

    until(lambda: not running(), 60, "the hook's errands")


@pytest.fixture
def site(serve, tmp_path, monkeypatch):
    server = serve("--shadow", config=QUICK)
    with closing(Relay(server.http)) as relay:
        settings = {"SPANWATCH_URL": relay.url, "SPANWATCH_RECORD": "true", "XDG_CACHE_HOME": str(tmp_path / "cache")}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(command, "PATIENCE", 60)
        yield server, relay, Talk(tmp_path)
        wait_for_errands()


def test_a_run_that_is_flagged_at_its_close_is_sent_without_those_around_it(site, tmp_path, monkeypatch) -> None:
    server, relay, talk = site
    monkeypatch.setenv("SPANWATCH_MASK_PATTERNS", json.dumps([r"EMP-\d+"]))
    talk.ask("A HEALTHY question")
    talk.answer("A HEALTHY answer")
    trace_id = talk.ask("Find the KEPT order of EMP-4471")
    talk.search("order", "[]")
    talk.answer("It ships on 12 May.")
    talk.ask("Another HEALTHY question")
    talk.answer("Another HEALTHY answer")
    assert files_with(tmp_path / "cache", "KEPT") == []
    talk.send("SessionEnd")
    wait_for_errands()

    (_, question), *rest = served_lines(server, trace_id)
    assert question.startswith("Find the KEPT order of [masked ")
    assert rest == [
        ("model", "Looking."),
        ("call", '{"pattern": "order"}'),
        ("result", "[]"),
        ("model", "It ships on 12 May."),
    ]
    assert [text for text in (b"KEPT", b"HEALTHY", b"EMP-4471") if text in relay.sent] == [b"KEPT"]
    spans = {step["span_id"] for step in server.get(f"/api/runs/{trace_id}").json()["steps"]}
    assert {one["span_id"] for one in server.get(f"/api/runs/{trace_id}/transcript").json()["messages"]} <= spans


def test_later_turns_follow_and_a_function_that_cannot_be_loaded_withholds_them(site, monkeypatch) -> None:
    server, relay, talk = site
    monkeypatch.setenv("SPANWATCH_MASK_FUNCTION", "nowhere:mask")
    trace_id = talk.ask("KEPT")
    talk.search("first", "KEPT")
    server.post("/api/commands", {"verb": "kill", "trace_id": trace_id, "author": "ann", "reason": "why"})
    talk.search("second", "KEPT")
    wait_for_errands()

    assert served_lines(server, trace_id) == [(role, WITHHELD) for role in ("user", *["model", "call", "result"] * 2)]
    assert b"KEPT" not in relay.sent


def test_an_interrupted_run_is_sent_without_the_next_prompt(site) -> None:
    server, relay, talk = site
    trace_id = talk.ask("KEPT")
    for _ in range(8):
        talk.search("kettle", "The kettle is packed and sent on the day of the order.")
    talk.search("lamp", "a later result")
    talk.ask("A HEALTHY question")
    wait_for_errands()

    assert [role for role, _ in served_lines(server, trace_id)] == ["user", *["model", "call", "result"] * 9]
    assert b"HEALTHY" not in relay.sent


@pytest.mark.slow
def test_the_real_claude_code(programs: list[Path], serve, tmp_path: Path) -> None:  # noqa: F811
    server = serve(config=QUICK)
    claude = Claude(programs, tmp_path / "home", server.url)
    claude.environment["SPANWATCH_RECORD"] = "true"
    claude.scripts = {
        "fine": [bash("cat 1.txt")],
        "work": [[delegate("TASK-loop")]],
        "loop": [bash("cat 0.txt")] * LOOP,
    }
    with claude.provider:
        assert claude.ask("fine")["result"] == ANSWER
        claude.ask("work")
    killed = until(lambda: server.get("/api/runs?only=killed").json()["runs"])[0]

    def is_whole() -> bool:
        told = served_lines(server, killed["trace_id"])
        return ("user", "TASK-work") in told and sum("Page 0" in (text or "") for _, text in told) >= 3

    until(is_whole, 60, "the recording")
    told = served_lines(server, killed["trace_id"])
    assert [(role, text) for role, text in told if role == "user"] == [("user", "TASK-work"), ("user", "TASK-loop")]
    assert [role for role, _ in told[:5]] == ["user", "call", "user", "call", "result"]
    assert files_with(server.data_dir, "Page 1") == files_with(server.data_dir, "TASK-fine") == []
