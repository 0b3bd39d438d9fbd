"""The slips that people make at the command line are named, and never pass for success."""

import socket
import subprocess
import threading

import pytest

from spanwatch.cli.client import call
from spanwatch.common.errors import UserError
from spanwatch.testing import Trace
from tests.support.server import SPANWATCH, Server
from tests.support.waiting import until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("slips") / "server", config="[runs]\ngrace_seconds = 0.1").start()
    try:
        server.send(Trace("shop", dimensions={"user": "alice", "session": "s1"}).answer().end().protobuf())
        until(lambda: "user" in server.get("/api/costs/groupings").json()["by"])
        yield server
    finally:
        server.kill()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("kill shop --reason r", "'shop' is not a trace id"),
        ("spare --agent shop --for 90d --reason r", "30 days at most"),
        ("erase usr=alice --yes", "no run has the dimension 'usr'; did you mean 'user'?"),
        ("erase agent=shop --yes", "no run has the dimension 'agent'"),
        ("export --where tennant=acme", "did you mean 'tenant'?"),
        ("report --since 1d --until 7d", "--since must be before --until"),
    ],
)
def test_a_slip_is_refused(server, arguments, message):
    done = server.cli(*arguments.split())
    assert done.returncode == 1
    assert message in done.stderr


def test_an_order_about_an_unknown_name_stands_with_a_warning(server):
    assert server.cli("spare", "--agent", "shop", "--session", "s1", "--reason", "r").stderr == ""
    done = server.cli("pause", "--agent", "sho*", "--reason", "r")
    assert "none of the runs of agent sho* has been seen" in done.stderr
    assert "`spanwatch resume --id " in done.stdout
    assert server.cli("resume", "--agent", "sho*").returncode == 0
    assert "has been seen" in server.cli("kill", "--run", "ab" * 16, "--reason", "r").stderr


def test_a_dimension_of_an_open_run_is_no_slip(server):
    server.send(Trace("shop", dimensions={"user_id": "7"}).turn("search", {}, "found").protobuf())
    until(lambda: server.get("/api/runs?where=user_id=7").json()["runs"])
    assert server.cli("erase", "user_id=7", "--yes").stdout == "Erased 1 run.\n"


def test_resume_takes_a_trace_id_as_spare_does(server):
    assert server.cli("spare", "ab" * 16, "--reason", "r").returncode == 0
    assert server.cli("resume", "ab" * 16).returncode == 0


def test_the_fuse_is_not_listed_as_a_detector(server):
    [diagnosis] = server.get("/api/doctor").json()["diagnoses"]
    names = {sight["detector"] for sight in diagnosis["detectors"]}
    assert "loop" in names
    assert "fuse" not in names


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"\x00\x00\x06\x04\x00\x00\x00\x00\x00\n", "HTTP port does$"),  # a gRPC port
        (b"HTTP/1.0 502 Bad Gateway\r\nContent-Type: text/html\r\n\r\n<html>\n</html>", "answered 502: Bad Gateway$"),
    ],
)
def test_another_programs_answer_gives_one_line(answer, message):
    def reply():
        with listener.accept()[0] as peer:
            peer.recv(65536)
            peer.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=reply, daemon=True).start()
        with pytest.raises(UserError, match=message):
            call(f"http://127.0.0.1:{listener.getsockname()[1]}", "GET", "/api/audit")


def test_a_badly_pasted_token_is_named(server, monkeypatch):
    monkeypatch.setenv("SPANWATCH_TOKEN", "token\r\n")
    assert call(server.url, "GET", "/api/dead-letters") == []
    monkeypatch.setenv("SPANWATCH_TOKEN", "\u201ctoken\u201d")
    with pytest.raises(UserError, match="SPANWATCH_TOKEN holds"):
        call(server.url, "GET", "/api/dead-letters")


def test_check_sees_the_flags_variables_and_a_route_that_cannot_match(tmp_path, monkeypatch):
    monkeypatch.setenv("SPANWATCH_WEBHOOK", "http://127.0.0.1:1/")
    (tmp_path / "s.toml").write_text("[[alerts.routes]]\nmatch = { detector = ['lop', 'cost*'] }\nto = []")
    done = subprocess.run([*SPANWATCH, "check", "s.toml"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "destinations: webhook" in done.stdout
    assert done.stderr == "spanwatch: route 1: no detector that is on matches 'lop'; did you mean 'loop'?\n"
