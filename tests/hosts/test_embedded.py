"""The default server, through its ports."""

import gzip
import json
import sqlite3
import stat
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import ANY

import grpc
import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanwatch.testing import Trace
from tests.support import forked
from tests.support.files import files_with
from tests.support.programs import free_port
from tests.support.samples import capture, export, healthy, looping, protobuf_of
from tests.support.server import Server
from tests.support.waiting import until

PROTOBUF, JSON = {"Content-Type": "application/x-protobuf"}, {"Content-Type": "application/json"}
GZIP, DEFLATE = {"Content-Encoding": "gzip"}, {"Content-Encoding": "deflate"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"), config="[fuse]\nenabled = false").start()
    yield server
    assert server.stop() == 0
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("way", ["json", "protobuf with gzip", "grpc"])
def test_a_real_loop_with_no_root_gives_one_incident_and_a_kill_and_a_healthy_run_neither(serve, receiver, way):
    server = serve("--webhook", receiver.url, config="[runs]\ngrace_seconds = 0.5")
    (good, good_spans), (bad, bad_spans) = capture("healthy"), capture("loop")
    for line in good_spans + bad_spans[:-1]:
        if way == "json":
            server.send(line)
        elif way == "grpc":
            export(server.grpc, protobuf_of(line))
        else:
            assert server.request("POST", "/v1/traces", gzip.compress(protobuf_of(line)), PROTOBUF | GZIP).status == 200
    signal = server.signal(bad, 30, "kill")
    assert signal.keys() >= {"id", "action", "trace_id", "run_id", "detector", "reason", "expires"}
    assert (signal["action"], signal["detector"]) == ("kill", "loop")
    until(lambda: server.metric("spanwatch_runs_total"))
    bodies = receiver.wait()
    assert len({body["incident_id"] for body in bodies}) == 1
    assert (bodies[0]["detector"], bodies[0]["status"], bodies[0]["trace_ids"]) == ("loop", "firing", [bad])
    assert server.signal(good) is None


def test_a_long_poll_and_an_event_stream_hear_a_kill_as_it_comes(server):
    earlier, trace, other = looping("streamed"), looping("streamed"), looping("another")
    server.send(earlier.protobuf())
    with (
        urllib.request.urlopen(f"{server.url}/v1/signals?service=streamed", timeout=60) as stream,
        ThreadPoolExecutor() as pool,
    ):
        poll = pool.submit(server.signal, trace.trace_id.upper(), 60, "kill")
        until(lambda: server.metric("spanwatch_signal_listeners") == 2)
        server.send(other.protobuf() + trace.protobuf())
        events = (json.loads(line[5:]) for line in stream if line.startswith(b"data:"))
        kills = (event for event in events if event["action"] == "kill")
        assert next(kills)["trace_id"] == earlier.trace_id
        assert next(kills) == poll.result() | {"ttl": ANY}


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"\xff\xff\xff", PROTOBUF, 400, "not an OTLP protobuf"),
        (b"{nonsense", JSON, 400, "not an OTLP JSON"),
        (b"null", JSON, 400, "not an OTLP JSON"),
        (b"plain", JSON | GZIP, 400, "Content-Encoding"),
        (b"{}", {"Content-Type": "text/plain"}, 415, "Content-Type"),
    ],
)
def test_an_undecodable_request_is_told_why(server, body, headers, status, cause):
    answer = server.request("POST", "/v1/traces", body, headers)
    assert answer.status == status
    assert cause in (Status.FromString(answer.body).message if headers == PROTOBUF else answer.json()["message"])


def test_a_deflated_body_is_taken_only_if_it_is_whole(server):
    body = zlib.compress((trace := looping()).protobuf())
    for size in (2, len(body) // 2):
        answer = server.request("POST", "/v1/traces", body[:size], PROTOBUF | DEFLATE)
        assert answer.status == 400
        assert "cut short" in Status.FromString(answer.body).message
    assert server.request("POST", "/v1/traces", body, PROTOBUF | DEFLATE).status == 200
    assert server.signal(trace.trace_id)["action"] == "kill"


def test_an_undecodable_grpc_request_is_told_why_and_listed(server):
    with pytest.raises(grpc.RpcError) as caught:
        export(server.grpc, b"\xff\xff\xff")
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "grpc" in server.cli("dead-letters").stdout


def test_the_good_spans_around_a_bad_one_count(server):
    request = (trace := looping()).request()
    request.resource_spans[0].scope_spans[0].spans[0].span_id = b"short"
    answer = server.request("POST", "/v1/traces", request.SerializeToString(), PROTOBUF)
    assert ExportTraceServiceResponse.FromString(answer.body).partial_success.rejected_spans == 1
    assert server.signal(trace.trace_id)["action"] == "kill"


@pytest.mark.parametrize("path", ["/v1/signals/xyz", f"/v1/signals/{'a' * 32}?wait=nan", "/v1/signals?trace=1"])
def test_a_bad_question_about_signals_gets_400(server, path):
    assert server.get(path).status == 400


def test_operators_kill_spare_pause_and_resume(server):
    going, spared = Trace("ordered", dimensions={"session": "s9"}).model(), looping("spared")
    server.send(going.protobuf())
    assert server.cli("kill", "--session", "s9", "--reason", "asked to").returncode == 0
    assert server.signal(going.trace_id)["reason"] == "asked to"
    server.cli("spare", going.trace_id, "--reason", "a mistake")
    assert server.signal(going.trace_id) is None

    server.cli("pause", "--agent", "spared", "--reason", "a release", "--for", "1h")
    assert "a release" in server.cli("orders").stdout
    server.send(spared.protobuf(slice(14)))
    assert server.signal(spared.trace_id) is None
    assert server.cli("resume", "--agent", "spared").returncode == 0
    server.send(spared.protobuf(slice(14, None)))
    assert server.signal(spared.trace_id)["action"] == "kill"
    assert "a mistake" in server.cli("audit").stdout


def test_files_are_private_and_hold_no_content(server):
    server.send(Trace().model(prompt="a private prompt").tool("t", "private arguments", "a private result").protobuf())
    server.post("/api/commands", {"verb": "spare", "agent": "x", "author": "a", "reason": "to have it all saved"})
    for path in [server.data_dir, *server.data_dir.iterdir()]:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
        assert path.is_dir() or b"private" not in path.read_bytes()


def second_server(folder, *flags: str) -> str:
    done = forked.spanwatch("serve", "--http", f"127.0.0.1:{free_port()}", "--grpc", "off", *flags, cwd=folder)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


def test_what_is_busy_or_away_is_named(server, tmp_path, monkeypatch):
    assert server.http in second_server(tmp_path, "--http", server.http)
    assert server.grpc in second_server(tmp_path, "--grpc", server.grpc)
    assert "another spanwatch is using" in second_server(tmp_path, "--data-dir", server.data_dir)
    monkeypatch.setenv("SPANWATCH_KAFKA__WAIT_SECONDS", "1")
    assert f"cannot reach Kafka at {(away := f'127.0.0.1:{free_port()}')}" in second_server(tmp_path, "--kafka", away)


def test_signals_orders_and_half_a_loop_survive_a_kill_9(serve):
    server, killed, halfway = serve(), looping(), looping()
    server.send(killed.protobuf() + halfway.protobuf(slice(6)))
    server.post("/api/commands", {"verb": "spare", "agent": "vip", "author": "a", "reason": "r"})
    server.send(halfway.protobuf(slice(6, 8)))  # most likely in the journal only
    signal = server.signal(killed.trace_id)
    server.kill()
    server.start()
    assert server.signal(killed.trace_id) == signal | {"ttl": ANY}
    server.send(halfway.protobuf(slice(8, 14)) + (vip := looping("vip")).protobuf())
    assert server.signal(halfway.trace_id)["action"] == "kill"
    assert server.signal(vip.trace_id) is None

    assert server.stop() == 0
    with closing(sqlite3.connect(server.data_dir / "state.db")) as db:
        db.execute("PRAGMA user_version = 2")
    newer = (server.data_dir / "state.db").read_bytes()
    assert "from a newer spanwatch" in second_server(server.directory, "--data-dir", server.data_dir)
    assert (server.data_dir / "state.db").read_bytes() == newer


def test_settings_reload_and_a_bad_file_leaves_the_last_good_ones(serve):
    server = serve()
    server.config.write_text("shadow = true\nruns.grace_seconds = 0.1\n[prices.models.ours]\ninput = 1000\noutput = 0")
    until(lambda: server.metric("spanwatch_settings_reloads_total", outcome="ok"))
    server.config.write_text("shadow = false\n[detectors.lop]")
    until(lambda: server.metric("spanwatch_settings_reloads_total", outcome="failed"))
    assert "did you mean 'loop'" in server.log.read_text()
    server.config.write_text("")
    until(lambda: server.metric("spanwatch_settings_reloads_total", outcome="failed") == 2)
    server.send((trace := looping()).protobuf() + Trace("priced").model("ours").end().protobuf() + healthy().protobuf())
    assert server.signal(trace.trace_id) is None
    assert server.metric("spanwatch_signals_withheld_total", reason="shadow") == 2
    assert until(lambda: server.metric("spanwatch_cost_usd_total", agent="priced")) == pytest.approx(1)


def test_an_erased_user_is_in_no_file(serve):
    server = serve(config="[runs]\ngrace_seconds = 0.1")
    server.send(Trace(dimensions={"user": "user-4711"}).turn("search", {}, "[]").answer().end().protobuf())
    until(lambda: "user-4711" in server.cli("export", "--flagged").stdout)
    assert server.cli("erase", "user=user-4711").returncode == 0
    until(lambda: not files_with(server.data_dir, "user-4711"))
