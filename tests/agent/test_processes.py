"""Runs that reach into other processes, forks, and the end of the program."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import closing
from pathlib import Path
from urllib.request import urlopen

import pytest
from opentelemetry import propagate

from spanwatch.agent import RunKilled, connect
from spanwatch.agent.transport import http, sender
from spanwatch.agent.transport.open_stream import OpenStream
from tests.frameworks.litellm_proxy import Relay
from tests.support.waiting import until

PROBE_SECONDS = 0.2
PRELUDE = """
import json, os, sys
from opentelemetry import context, propagate, trace
from spanwatch.agent import RunKilled, connect, current_run
from tests.agent.shop import Shop

watch = connect(sys.argv[1], service=sys.argv[2])
shop = Shop()
shop.tracer = trace.get_tracer("shop")
"""


@pytest.fixture
def program(stand_in):
    started = []

    def start(code: str, service: str = "shop-agent", *arguments: str) -> subprocess.Popen:
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), stand_in.url, service, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def carried() -> str:
    headers = {}
    propagate.inject(headers)
    return json.dumps(headers)


def test_a_sub_agent_in_another_process_stops_with_the_run_and_its_other_work_goes_on(watch, stand_in, program):
    sub_agent = """
        token = context.attach(propagate.extract(json.loads(sys.argv[3])))
        for attempt in ("during", "after"):
            try:
                with watch.run("researcher"):
                    shop.keep_going()
            except RunKilled as stop:
                print(attempt, stop.reason)
        context.detach(token)
        with watch.run():
            shop.turn()
    """
    with pytest.raises(RunKilled), watch.run() as run:
        child = program(sub_agent, "research-agent", carried())
        until(stand_in.spans)
        stand_in.kill(run)
    assert child.communicate(timeout=60) == ("during it repeats itself\nafter it repeats itself\n", "")
    owners = {(span["spanwatch.agent"], span["spanwatch.run.id"] == run.run_id) for span in stand_in.spans()}
    assert owners == {("shop-agent", True), ("research-agent", False)}


def test_a_sub_agent_with_no_block_of_its_own_stops_too(watch, stand_in, program):
    sub_agent = "context.attach(propagate.extract(json.loads(sys.argv[3]))); shop.keep_going()"
    with pytest.raises(RunKilled), watch.run() as run:
        child = program(sub_agent, "research-agent", carried())
        assert until(stand_in.spans)[0]["spanwatch.run.id"] == run.run_id
        stand_in.kill(run)
    assert "spanwatch killed this run: it repeats itself" in child.communicate(timeout=60)[1]


def test_a_forked_child_sends_its_own_spans_once_and_hears_kills(stand_in, program):
    parent = program(
        """
        import multiprocessing

        def child():
            try:
                with watch.run("child"):
                    shop.keep_going()
            except RunKilled:
                print("child stopped", flush=True)

        watch.ready(30)
        with shop.tool("before"):
            pass
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        try:
            with watch.run("parent"):
                shop.keep_going()
        except RunKilled:
            print("parent stopped")
        """
    )
    stopped = set()

    class Target:
        def __init__(self, span):
            self.trace_id, self.run_id = span["trace_id"], span["spanwatch.run.id"]

    for _ in ("child", "parent"):
        span = until(lambda: [s for s in stand_in.spans() if s["name"] == "search" and s["trace_id"] not in stopped])[0]
        stopped.add(span["trace_id"])
        stand_in.signal(Target(span))
    assert parent.communicate(timeout=60)[0] == "child stopped\nparent stopped\n"
    spans = stand_in.spans()
    assert len({span["span_id"] for span in spans}) == len(spans)
    assert {"before", "child", "parent"} <= {span["name"] for span in spans}  # each process flushed as it left
    assert len(stand_in.receipts) == 2


def test_a_program_exits_though_the_server_hangs(stand_in, program):
    stand_in.awake.clear()
    impatient = "from spanwatch.agent.transport import link; link.EXIT_PATIENCE = 0.2\n"
    output, log = program(impatient + "with watch.run(): print('done')").communicate(timeout=60)
    assert output == "done\n"
    assert log.startswith("dropping spans") and log.count("\n") == 1


GEVENT_APP = """
import sys
from opentelemetry import trace
from spanwatch.agent import RunKilled, connect
from tests.agent.shop import Shop

watch = connect(service="shop-agent")
assert watch.ready(30)
shop = Shop()
shop.tracer = trace.get_tracer("shop")

def app(environ, respond):
    respond("200 OK", [])
    try:
        with watch.run():
            shop.keep_going() if environ["PATH_INFO"] == "/loop" else shop.turn()
    except RunKilled as stop:
        return [stop.detector.encode()]
    return [str(watch.flush()).encode()]
"""


def test_a_gevent_worker_that_patches_after_connect_serves_its_requests_and_hears_kills(plain_server, tmp_path):
    (tmp_path / "preloaded.py").write_text(GEVENT_APP)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["-k", "gevent", "--preload", "--pythonpath", tmp_path, "--bind", f"fd://{listener.fileno()}"]
        with subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "--graceful-timeout", "1", "preloaded:app"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"SPANWATCH_URL": plain_server.url},
            pass_fds=[listener.fileno()],
        ) as gunicorn:
            try:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                assert [urlopen(url + path, timeout=60).read() for path in ("/", "/loop")] == [b"True", b"loop"]
            finally:
                gunicorn.terminate()


def test_our_threads_import_nothing_to_connect_since_a_fork_would_inherit_the_lock(plain_server):
    program = """
        import sys, threading
        from spanwatch.agent import connect

        late, main = [], threading.get_ident()
        sys.addaudithook(lambda event, args: event == "import" and threading.get_ident() != main and late.append(args))
        watch = connect(sys.argv[1], service="shop")
        with watch.run("request"):
            pass
        print(watch.flush(60), [name for name, *_ in late])
    """
    command = [sys.executable, "-c", textwrap.dedent(program), plain_server.url]
    assert subprocess.check_output(command, text=True) == "True []\n"


@pytest.mark.parametrize("streams", [True, False], ids=["stream", "requests"])
def test_a_flush_gets_past_connections_that_have_died_unnoticed(plain_server, stand_in, shop, monkeypatch, streams):
    monkeypatch.setattr(http, "TIMEOUT", 600)  # so that only giving up early can pass
    monkeypatch.setattr(OpenStream.demand, "__defaults__", (600,))
    for module in (http, sender):
        monkeypatch.setattr(module, "PROBE_SECONDS", PROBE_SECONDS)
    with (
        closing(Relay(plain_server.http if streams else stand_in.url.removeprefix("http://"))) as relay,
        connect(relay.url, service="shop-agent", provider=shop.provider) as watch,
    ):
        assert watch.ready(30)
        for _ in range(2):
            relay.go_silent()
            time.sleep(PROBE_SECONDS)
            with watch.run():
                shop.turn()
            assert watch.flush(30)
        assert watch.stats.sent == 6


def test_a_flush_fails_if_the_stream_has_died_unnoticed_and_no_new_connection_can_be_made(
    plain_server, shop, monkeypatch
):
    monkeypatch.setattr(sender, "PROBE_SECONDS", PROBE_SECONDS)
    with closing(Relay(plain_server.http)) as relay:
        watch = connect(relay.url, service="shop-agent", provider=shop.provider)
        assert watch.ready(30)
        relay.go_silent()
    shop.turn()
    assert not watch.flush(30) and watch.stats.sent == 0
