"""Tokens, TLS, web pages, oversized input, a full disk and a wedged process."""

import base64
import gzip
import http.client
import json
import resource
import sqlite3
import ssl
import urllib.request
from contextlib import closing

import grpc
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from spanwatch.protocol.stream import PROTOCOL
from spanwatch.testing import Trace
from tests.support.samples import export, healthy, looping
from tests.support.secure_broker import make_certificate
from tests.support.server import Server
from tests.support.waiting import until
from tests.support.workload import stored_runs

PROTOBUF, JSON = {"Content-Type": "application/x-protobuf"}, {"Content-Type": "application/json"}
TOKENS = "[server.tokens]\nagent = 'for-agents'\nreader = 'for-readers'\noperator = 'for-operators'\n"
ORDER = b'{"verb": "kill", "agent": "a", "author": "a", "reason": "r"}'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"), config="[limits]\nlisteners = 1").start()
    yield server
    server.kill()


def test_each_token_opens_its_own_doors(serve):
    server = serve(config=TOKENS)
    doors = [
        ("POST", "/v1/traces", b"{}"),
        ("GET", f"/v1/signals/{'a' * 32}", None),
        ("GET", "/", None),
        ("GET", "/metrics", None),
        ("POST", "/api/commands", ORDER),
        ("GET", "/healthz", None),
    ]

    def statuses(authorization: str) -> list[int]:
        return [server.request(*door, JSON | {"Authorization": authorization}).status for door in doors]

    assert statuses("") == statuses("Bearer wrong") == statuses("Basic é") == [401, 401, 401, 401, 401, 200]
    assert statuses("Bearer for-agents") == [200, 204, 403, 403, 403, 200]
    assert statuses(f"Basic {base64.b64encode(b'me:for-agents').decode()}") == [200, 204, 403, 403, 403, 200]
    assert statuses(f"Basic {base64.b64encode(b'me:for-readers').decode()}") == [403, 403, 200, 200, 403, 200]
    assert statuses("Bearer for-operators") == [200, 204, 200, 200, 201, 200]
    export(server.grpc, b"", "for-agents")
    for token, code in [("wrong", "UNAUTHENTICATED"), ("for-readers", "PERMISSION_DENIED")]:
        with pytest.raises(grpc.RpcError, match=code):
            export(server.grpc, b"", token)
    assert "for-" not in server.log.read_text()


def test_both_ports_speak_tls(tmp_path):
    certificate, key = make_certificate(tmp_path, "server")
    server = Server(tmp_path, config=f"[server]\ntls_cert = '{certificate}'\ntls_key = '{key}'").start(wait=False)
    try:
        until(lambda: "ready" in server.log.read_text())
        export(server.grpc, (trace := looping()).protobuf(), trust=certificate.read_bytes())
        context = ssl.create_default_context(cafile=certificate)
        with urllib.request.urlopen(f"https://{server.http}/v1/signals/{trace.trace_id}", context=context) as answer:
            assert answer.status == 200
    finally:
        server.kill()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example", "Sec-Fetch-Site": "same-origin"},
    ],
)
def test_a_web_page_can_send_neither_a_kill_nor_spans(server, headers):
    assert server.request("POST", "/api/commands", ORDER, JSON | headers).status == 403
    assert server.request("POST", "/v1/traces", b"{}", JSON | headers).status == 403
    assert server.request("POST", "/v1/traces", b"{}", JSON | {"Origin": server.url}).status == 200


def peak_megabytes(server: Server) -> float:
    with open(f"/proc/{server.process.pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_bombs_and_deep_nesting_are_refused_in_little_memory(server):
    before = peak_megabytes(server)
    bomb = gzip.compress(bytes(2**24)) * 64  # a gigabyte
    assert server.request("POST", "/v1/traces", bomb, PROTOBUF | {"Content-Encoding": "gzip"}).status == 413
    deep = b'{"resourceSpans":[{"resource":{"attributes":[{"key":"a","value":' + b'{"arrayValue":{"values":[' * 100_000
    assert server.request("POST", "/v1/traces", deep, JSON).status == 400
    connection = http.client.HTTPConnection(server.http)
    connection.request("POST", "/v1/traces", headers=PROTOBUF | {"Content-Length": str(2**30)})
    assert connection.getresponse().status == 413
    connection.close()
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        export(server.grpc, bytes(2**29), compression=grpc.Compression.Gzip)
    assert peak_megabytes(server) - before < 200
    assert server.metric("spanwatch_limit_hits_total", limit="request_bytes") == 2
    server.send(healthy().protobuf())


def test_past_the_limit_of_listeners_the_next_is_asked_to_come_back(server):
    with urllib.request.urlopen(f"{server.url}/v1/signals"):
        answer = server.get(f"/v1/signals/{'a' * 32}")
    assert (answer.status, answer.headers["Retry-After"]) == (503, "1")


def test_too_many_bytes_in_progress_get_503(serve):
    server = serve(config="[limits]\npending_bytes = 1000")
    slow = http.client.HTTPConnection(server.http)
    slow.request("POST", "/v1/traces", bytes(998), headers=PROTOBUF | {"Content-Length": "999"})
    answer = until(
        lambda: (got := server.request("POST", "/v1/traces", healthy().protobuf(), PROTOBUF)).status != 200 and got
    )
    assert (answer.status, answer.headers["Retry-After"]) == (503, "1")
    slow.close()
    until(lambda: server.request("POST", "/v1/traces", healthy().protobuf(), PROTOBUF).status == 200)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_refuses_spans_but_kills_go_on_and_people_are_told(serve, receiver):
    server = serve("--webhook", receiver.url, config="[runs]\ngrace_seconds = 0.1")
    going, traces = Trace("ordered").model(), [healthy()]
    server.send(going.protobuf())
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (300_000, resource.RLIM_INFINITY))
    while (answer := server.request("POST", "/v1/traces", traces[-1].protobuf(), PROTOBUF)).status == 200:
        traces.append(healthy())
    assert (answer.status, answer.headers["Retry-After"]) == (503, "1")
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))

    assert server.request("POST", "/v1/traces", (loop := looping(turns=20)).protobuf(), PROTOBUF).status == 503
    assert server.signal(loop.trace_id, 30, "kill")
    order = server.post("/api/commands", {"verb": "kill", "trace_id": going.trace_id, "author": "a", "reason": "r"})
    assert order.status == 503 and b"has taken effect" in order.body
    assert server.signal(going.trace_id, 30, "kill")
    with connect(f"ws://{server.http}/v1/stream", subprotocols=[PROTOCOL], proxy=None) as stream:
        stream.send(json.dumps({"hold": [(streamed := looping(turns=20)).trace_id]}))
        stream.send(streamed.protobuf(slice(2)))
        assert server.get("/readyz").status == 503
        receiver.wait(detector="server", status="firing")
        stream.send(streamed.protobuf(slice(2, None)))
        while '"kill"' not in (said := stream.recv(60)):
            assert json.loads(said).get("ack", 0) <= 1
        assert "spans are refused" in server.log.read_text()
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        with pytest.raises(ConnectionClosed):  # so that the agent sends its spans again
            while True:
                assert json.loads(stream.recv(60)).get("ack", 0) <= 1

    until(lambda: server.request("POST", "/v1/traces", traces[-1].protobuf(), PROTOBUF).status == 200)
    receiver.wait(detector="server", status="resolved")
    server.kill()
    server.start()
    assert server.signal(going.trace_id, 0, "kill")
    until(lambda: {run["trace_id"] for run in stored_runs(server)} >= {trace.trace_id for trace in traces})


def test_a_process_that_a_detector_has_wedged_exits_and_names_it(serve, tmp_path, hurry):
    hurry("watchdog", HUNG_SECONDS=1)
    (tmp_path / "mine.py").write_text(
        "import time\nfrom spanwatch.detectors import Detector\nclass Stubborn(Detector):\n"
        " def on_close(*_):\n  while True:\n   try: time.sleep(100)\n   except BaseException: pass"
    )
    server = serve("--detector", "mine:Stubborn", config="[limits]\nwatchdog_seconds = 5\n[runs]\ngrace_seconds = 0.1")
    server.send(healthy().protobuf())
    assert server.process.wait(100) == 70
    assert "watchdog: detector stubborn hangs" in server.log.read_text()


def test_spans_that_cannot_be_saved_yet_are_refused_while_kills_go_on(serve):
    server, trace = serve(config="[limits]\npending_spans = 20"), looping()
    with closing(sqlite3.connect(server.data_dir / "state.db")) as db:
        db.execute("BEGIN IMMEDIATE")
        server.send(trace.protobuf())
        assert server.signal(trace.trace_id)["action"] == "kill"
        while (answer := server.request("POST", "/v1/traces", healthy().protobuf(), PROTOBUF)).status == 200:
            pass
        assert answer.status == 503 and answer.headers["Retry-After"] == "1"
        until(lambda: b"state.db: database is locked" in server.get("/readyz").body)
    until(lambda: server.request("POST", "/v1/traces", healthy().protobuf(), PROTOBUF).status == 200)
