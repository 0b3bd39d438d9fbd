"""The library's stream to a real server: through proxies, across a crash, and where it cannot be opened."""

import asyncio
import logging
import os
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
from opentelemetry import context, propagate

from spanwatch.agent import RunKilled, connect
from spanwatch.agent.transport import stream_client
from tests.agent.shop import Shop
from tests.agent.test_stream import order
from tests.docs import blocks
from tests.support.collector import listening
from tests.support.programs import free_port, require
from tests.support.proxy import nginx
from tests.support.runs import stopped_kill
from tests.support.server import Server
from tests.support.waiting import until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(
        tmp_path_factory.mktemp("server"), config='[server.tokens]\nagent = "for-agents"\noperator = "for-people"'
    )
    server.token = "for-people"
    yield server.start()
    server.kill()


def joined(url: str, shop: Shop, **options):
    watch = connect(url, service="shop-agent", token="for-agents", provider=shop.provider, **options)
    assert watch.ready(30)
    return watch


def ways_of_a_killed_run(server: Server, watch, shop: Shop) -> set[str]:
    """Has a looping run stopped, and says how its spans came."""
    before = {way: server.metric("spanwatch_spans_total", source=way) for way in ("stream", "http")}
    with pytest.raises(RunKilled), watch.run() as run:
        shop.keep_going()
    assert watch.flush() and watch.stats.dropped == 0
    until(lambda: server.get(f"/api/runs/{run.trace_id}").status == 200)
    assert stopped_kill(server, {"trace_id": run.trace_id})["detector"] == "loop"
    return {way for way, count in before.items() if server.metric("spanwatch_spans_total", source=way) > count}


def documented_location(server: Server) -> str:
    """The nginx settings in the manual."""
    [settings] = blocks("guides/connect/protocol.md", "nginx")
    return settings.replace("127.0.0.1:4318", server.http)


@contextmanager
def tinyproxy(directory):
    """Yields its URL, with the login that it demands."""
    port, settings = free_port(), directory / "tinyproxy.conf"
    settings.write_text(f'Port {port}\nListen 127.0.0.1\nBasicAuth ana secret\nLogFile "{directory}/tinyproxy.log"\n')
    with subprocess.Popen([require("tinyproxy"), "-d", "-c", settings]) as process:
        try:
            until(lambda: listening(port), 30, "tinyproxy to listen")
            yield f"http://ana:secret@127.0.0.1:{port}"
        finally:
            process.kill()


def test_it_goes_through_https_proxy_and_a_reverse_proxy_with_tls(server, shop, certificate, tmp_path, monkeypatch):
    port = free_port()
    tls = f"listen 127.0.0.1:{port} ssl; ssl_certificate {certificate.path}; ssl_certificate_key {certificate.key};"
    location = documented_location(server).replace("location /v1/", "location /watch/v1/")
    with nginx(tmp_path / "nginx", free_port(), tls + location), tinyproxy(tmp_path) as proxy:
        monkeypatch.setenv("https_proxy", proxy)
        monkeypatch.setenv("no_proxy", "example.com")
        with joined(f"https://127.0.0.1:{port}/watch", shop, tls=certificate.trust()) as watch:
            assert ways_of_a_killed_run(server, watch, shop) == {"stream"}
            for _ in range(3000):  # more than the sockets hold
                shop.tracer.start_span("filler", attributes={"gen_ai.operation.name": "chat"}).end()
            assert watch.flush(60) and watch.stats.dropped == 0
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        joined(f"https://127.0.0.1:{port}/watch", shop, tls=certificate.trust()).close()
        assert (tmp_path / "tinyproxy.log").read_text().count(f"CONNECT 127.0.0.1:{port}") == 1


def test_it_falls_back_where_a_proxy_passes_no_websocket_and_tries_again(server, shop, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(stream_client, "FIRST_RETRY_SECONDS", 0.1)
    monkeypatch.setattr(stream_client, "LONGEST_RETRY_SECONDS", 0.1)
    (blocked := tmp_path / "blocked").touch()
    location = documented_location(server).replace("$http_upgrade", "$allowed")
    switch = f'set $allowed $http_upgrade; if (-f {blocked}) {{ set $allowed ""; }}'
    with nginx(tmp_path / "nginx", free_port(), switch + location) as url, joined(url, shop) as watch:
        assert ways_of_a_killed_run(server, watch, shop) == {"http"}
        blocked.unlink()
        until(watch.link.stream)
        assert ways_of_a_killed_run(server, watch, shop) == {"stream"}
        assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_spans_may_go_elsewhere_while_signals_come_on_the_stream(server, shop, stand_in):
    with joined(stand_in.url, shop, signals=server.url) as watch:
        with pytest.raises(RunKilled), watch.run() as run:
            order(server, trace_id=run.trace_id)
            shop.keep_going()
        assert watch.flush() and watch.link.stream()
    assert stand_in.spans() and not stand_in.receipts


@pytest.mark.parametrize("kind", ["with", "async with", "no block"])
def test_a_sub_agent_of_a_run_that_was_killed_before_it_began_makes_no_call(server, shop, kind, monkeypatch):
    monkeypatch.setattr(stream_client, "CONFIRM_SECONDS", 30)  # however busy this machine is
    elsewhere, headers = Shop(), {}
    with joined(server.url, shop) as watch, joined(server.url, elsewhere) as other:
        with pytest.raises(RunKilled), watch.run():
            propagate.inject(headers)
            shop.keep_going()
        assert not other.link.kills._signals  # a process of the same service has heard nothing

        async def sub_agent():
            async with other.run("researcher"):
                pytest.fail("the sub-agent began")

        token = context.attach(propagate.extract(headers))
        with pytest.raises(BaseException, match="stopped before it could finish"):
            if kind == "async with":
                asyncio.run(sub_agent())
            with other.run("researcher") if kind == "with" else elsewhere.model():
                pytest.fail("the call began")
        context.detach(token)


def test_a_forked_child_has_a_stream_of_its_own_and_holds_the_run_it_was_forked_in(server, shop):
    with joined(server.url, shop) as watch:
        with pytest.raises(RunKilled), watch.run() as run:
            if not (child := os.fork()):
                try:
                    shop.keep_going(seconds=30)
                finally:
                    os._exit(0 if run.killed else 1)
            assert os.waitpid(child, 0)[1] == 0
            until(lambda: run.killed)
        assert ways_of_a_killed_run(server, watch, shop) == {"stream"}


def test_baggage_with_a_run_id_that_is_none_neither_ends_the_stream_nor_holds_every_run(server, shop):
    headers = {"traceparent": f"00-{'5' * 32}-{'6' * 16}-01", "baggage": "spanwatch.run.id=*,spanwatch.agent=other"}
    order(server, trace_id="7" * 32)
    with joined(server.url, shop) as watch:
        before = watch.link.stream()
        with shop.model(context=propagate.extract(headers)):
            pass
        assert watch.flush() and watch.link.stream() is before
        assert not watch.link.kills._signals


def test_acknowledged_spans_survive_a_crash_and_the_rest_are_sent_again(serve, shop):
    server = serve()

    def work(pages: range) -> None:
        for page in pages:
            with shop.tool("read", page, f"Chapter {page * 'I'}"):
                time.sleep(0.005)

    with joined(server.url, shop) as watch, watch.run() as run:
        work(range(20))
        assert watch.flush() and watch.stats.sent == 20
        server.process.send_signal(signal.SIGSTOP)
        work(range(20, 50))
        assert not watch.flush(0.2) and watch.stats.sent == 20
        server.kill()
        server.start()
        until(lambda: watch.stats.sent == 50)
        assert server.metric("spanwatch_spans_total") == 30 and watch.stats.dropped == 0
        until(
            lambda: (
                (page := server.get(f"/api/runs/{run.trace_id}")).status == 200
                and page.json()["run"]["tool_calls"] == 50
            )
        )


@pytest.mark.slow
def test_a_server_that_takes_no_such_span_still_sends_signals(serve, shop):
    server = serve(config="[limits]\nrequest_bytes = 300")
    with joined(server.url, shop) as watch, pytest.raises(RunKilled), watch.run() as run:
        shop.turn()
        until(lambda: watch.stats.dropped == 2)
        order(server, trace_id=run.trace_id)
        until(lambda: run.killed)
