"""Real servers that record plain OTLP, and who may read what they keep."""

import base64
import json
import urllib.request
from pathlib import Path

import pytest

from spanwatch.common.errors import UserError
from spanwatch.recording.parts import encode_part
from spanwatch.settings import load_settings
from spanwatch.testing import Trace
from tests.recording.making import Chat, parts_of, served_lines, topic_bytes
from tests.support.files import files_with
from tests.support.samples import produce
from tests.support.server import Server
from tests.support.waiting import until

RECORDING = "[runs]\ngrace_seconds = 0.2\n[recording]\notlp = true\npatterns = ['EMP-\\d+']\n"
TOKENS = '[server.tokens]\nagent = "a-token"\nreader = "r-token"\ncontent = "c-token"\noperator = "o-token"\n'
MASKED = ("ann@example.com", "13800138000", "EMP-4471")


def looping(user: str = "ann") -> Chat:
    chat = Chat(f"KEPT-{user} 邮箱是ann@example.com电话13800138000, EMP-4471", dimensions={"user": user})
    for _ in range(8):
        chat.turn("search", {"q": "refund"}, ["Refunds within 30 days."])
    return chat


def healthy() -> Trace:
    return Chat("HEALTHY question").turn("get_order", {"id": "HEALTHY"}, "HEALTHY result").answer("HEALTHY").trace


def wait_for(server: Server, trace: Trace, messages: int) -> list[tuple[str, str]]:
    until(lambda: len(served_lines(server, trace.trace_id)) == messages, 60, f"{messages} recorded messages")
    return served_lines(server, trace.trace_id)


def erase(server: Server, user: str) -> None:
    assert server.post("/api/erasures", {"dimension": "user", "value": user, "author": "dpo"}).json()["done"]


def test_only_a_flagged_run_is_kept_and_only_masked_until_it_is_erased(serve, receiver) -> None:
    server = serve("--shadow", "--webhook", receiver.url, config=RECORDING)
    good, chat = healthy(), looping()
    server.send(good.protobuf())
    server.send(chat.trace.json())
    told = wait_for(server, chat.trace, 18)
    assert told[1][1].startswith("KEPT-ann 邮箱是[email ")

    server.stop()
    server.start()  # the run is still flagged, so its later turns follow
    sent = len(chat.trace.spans)
    server.send(chat.answer("A later answer.").trace.protobuf(slice(sent, None)))
    assert wait_for(server, chat.trace, 19) == [*told, ("model", "A later answer.")]

    assert server.get(f"/api/runs/{good.trace_id}/transcript").status == 404
    assert [text for text in ("HEALTHY", *MASKED) if files_with(server.data_dir, text)] == []
    [file] = files_with(server.directory, "KEPT-ann")
    assert (server.data_dir / "history.recordings" / file).exists()
    until(lambda: receiver.requests, 30, "an alert")
    assert "KEPT" not in f"{receiver.requests}{server.get('/metrics').body}"

    erase(server, "ann")
    assert files_with(server.directory, "KEPT-ann") == files_with(server.directory, "Refunds within") == []
    assert "read of a recording" in server.get("/api/audit").body.decode()


def test_plain_otlp_is_not_recorded_unless_that_is_set_and_agents_parts_are_always_taken(serve) -> None:
    server, plain, sent = serve(), looping("ann").trace, looping("bob").trace
    server.send(plain.protobuf())
    assert server.get(f"/v1/flags/{plain.trace_id}?wait=30").json()["trace_id"] == plain.trace_id
    assert server.request("POST", "/v1/recordings", encode_part(parts_of(sent)[0])).status == 204
    assert len(served_lines(server, sent.trace_id)) == 18

    refusal = server.request("POST", "/v1/recordings", b'{"excerpts": "KEPT-ann"}')
    assert (refusal.status, refusal.body) == (400, b"not a part of a recording")
    assert server.get(f"/v1/flags/{sent.trace_id}").status == 204
    server.stop()
    assert files_with(server.directory, "KEPT-ann") == []


def test_flags_reach_only_the_streams_that_ask_for_them(serve) -> None:
    server, trace = serve(), looping().trace
    with (
        urllib.request.urlopen(f"{server.url}/v1/signals?service={trace.agent}") as plain,
        urllib.request.urlopen(f"{server.url}/v1/signals?service={trace.agent}&flags=1") as asking,
    ):
        server.send(trace.protobuf())
        assert b"event: flag\n" in iter(asking.readline, b"")
        assert json.loads(asking.readline().removeprefix(b"data: "))["trace_id"] == trace.trace_id
        server.stop()
        events = [line for line in plain if line.strip() and not line.startswith(b":")]
    assert {json.loads(line.removeprefix(b"data: "))["action"] for line in events} == {"steer", "kill"}


def check_access(server: Server, trace: Trace) -> None:
    path = f"/api/runs/{trace.trace_id}/transcript"

    def status(token: str | None, name: str | None = None) -> int:
        server.token = token
        basic = {"Authorization": f"Basic {base64.b64encode(f'{name}:{token}'.encode()).decode()}"} if name else {}
        answer = server.request("GET", path, None, basic)
        assert (b"KEPT" in answer.body) == (answer.status == 200)
        return answer.status

    def reads() -> list[str]:
        entries = server.get("/api/audit").json()["entries"]
        return [entry["by"] for entry in entries if entry["event"] == "read of a recording"]

    before = len(reads())
    assert [status(token) for token in (None, "a-token", "r-token")] == [401, 403, 403]
    assert status("r-token", "Ann") == 403
    assert (status("o-token"), status("c-token", "Ann")) == (200, 200)
    until(lambda: len(reads()) == before + 2, 30, "the audit log")
    assert reads()[:2] == ["Ann, with the content token", "the operator token"]
    assert server.post("/api/erasures", {"dimension": "user", "value": "ann", "author": "x"}).status == 403
    server.token = "o-token"


def test_reading_needs_the_operators_or_the_content_token_and_is_audited(serve) -> None:
    server, trace = serve(config=RECORDING + TOKENS), looping().trace
    server.token = "o-token"
    server.send(trace.protobuf())
    wait_for(server, trace, 18)
    check_access(server, trace)


@pytest.mark.parametrize(
    ("setting", "problem"),
    [("patterns = ['(']", "not a regular expression"), ("function = 'nowhere:mask'", "cannot load nowhere:mask")],
)
def test_a_bad_setting_is_named(tmp_path: Path, setting: str, problem: str) -> None:
    (config := tmp_path / "spanwatch.toml").write_text(f"[recording]\n{setting}\n")
    with pytest.raises(UserError, match=problem):
        load_settings(config)


def test_workers_on_kafka_each_send_their_share_of_a_flagged_run(serve, kafka: str, prefix: str) -> None:
    workers = [serve("--kafka", kafka, config=RECORDING + TOKENS) for _ in range(2)]
    for worker in workers:
        worker.token = "o-token"
    good, trace, other = healthy(), looping().trace, looping("bob").trace
    workers[0].send(good.protobuf())
    for place in range(len(trace.spans)):
        workers[place // 2 % 2].send(trace.protobuf(slice(place, place + 1)))
    produce(kafka, f"{prefix}.in", [other.protobuf()])

    assert wait_for(workers[0], trace, 18) == wait_for(workers[1], trace, 18)
    wait_for(workers[0], other, 18)
    for worker in workers:  # one of them forwards
        check_access(worker, trace)
    ours = ("steps", "steps.state", "findings", "findings.state", "summaries", "signals", "flags", "dead_letters")
    assert [name for name in ours if b"KEPT" in topic_bytes(kafka, f"{prefix}.{name}")] == []
    recorded = topic_bytes(kafka, f"{prefix}.recordings").decode()
    assert [text for text in ("KEPT-ann", "HEALTHY", *MASKED) if text in recorded] == ["KEPT-ann"]

    successor, control = sorted(workers, key=Server.became_control)
    assert files_with(control.data_dir, "KEPT-ann")
    control.stop()
    wait_for(successor, trace, 18)
    erase(successor, "ann")
    control.start()
    until(lambda: not any(files_with(worker.directory, "KEPT-ann") for worker in workers), 60, "the erasure")
    wait_for(control, other, 18)
    assert served_lines(control, trace.trace_id) == []
