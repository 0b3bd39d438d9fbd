"""A server that is down, slow or refusing never holds the agent up."""

import logging

import pytest

from spanwatch.agent import RunKilled, connect
from spanwatch.agent.transport import sender
from tests.agent.stand_in import StandIn
from tests.support.programs import free_port
from tests.support.waiting import until


def warnings(caplog) -> list[str]:
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_spans_and_signals_wait_for_a_server_that_comes_up_late(shop, caplog):
    port = free_port()
    watch = connect(f"http://127.0.0.1:{port}", service="shop-agent", provider=shop.provider)
    with pytest.raises(RunKilled), watch.run() as run:
        for _ in range(3):
            shop.turn()
            assert not watch.flush()
        assert not watch.ready()
        server = StandIn(port)
        server.signal(run)
        with server:
            until(lambda: len(server.spans()) == 6 and server.receipts)
            [warning] = warnings(caplog)
    assert f"127.0.0.1:{port} is unavailable" in warning and "refused" in warning


def test_a_broker_that_is_down_is_said_once(shop, caplog):
    with connect(f"kafka://127.0.0.1:{free_port()}", provider=shop.provider) as watch:
        for _ in range(3):
            with watch.run():
                shop.turn()
            assert not watch.flush()
        [warning] = warnings(caplog)
    assert "is unavailable" in warning
    assert watch.stats.dropped == 9


def test_a_hung_server_costs_only_the_spans_past_the_buffer(watch, shop, stand_in, caplog, monkeypatch):
    monkeypatch.setattr(sender, "MOST_WAITING_SPANS", 100)
    stand_in.awake.clear()
    with pytest.raises(RunKilled), watch.run() as run:
        for number in range(301):
            with shop.tool():
                pass
            if number == 0:
                until(lambda: stand_in.attempts)
        stand_in.kill(run)
    assert not watch.flush(0.05)
    stand_in.awake.set()
    assert watch.flush()
    assert (watch.stats.sent, watch.stats.dropped, len(stand_in.spans())) == (101, 201, 101)
    assert len(warnings(caplog)) == 1


def test_a_long_outage_keeps_the_newest_spans(watch, shop, stand_in, monkeypatch):
    monkeypatch.setattr(sender, "MOST_HELD_BYTES", 5000)
    monkeypatch.setattr(sender, "LARGEST_REQUEST", 1000)
    stand_in.answers = [(503, {"Retry-After": "30"})] * 1000
    for number in range(40):
        with shop.tool(f"tool_{number}"):
            pass
        watch.flush()
    stand_in.answers.clear()
    assert watch.flush()
    names = [span["name"] for span in stand_in.spans()]
    assert 0 < len(names) < 40
    assert names == [f"tool_{number}" for number in range(watch.stats.dropped, 40)]


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_honoured(watch, shop, stand_in, status):
    stand_in.answers = [(status, {"Retry-After": "1"})]
    shop.turn()
    shop.turn()
    until(lambda: len(stand_in.spans()) == 4)
    assert stand_in.attempts[1] - stand_in.attempts[0] >= 1


def test_a_request_that_is_refused_for_good_is_dropped_and_the_next_goes(watch, shop, stand_in):
    stand_in.answers = [(400, {})]
    for name in ("first", "second"):
        with shop.tool(name):
            pass
        watch.flush()
    assert [span["name"] for span in stand_in.spans()] == ["second"]
    assert (watch.stats.sent, watch.stats.dropped) == (1, 1)


def test_a_burst_goes_in_requests_that_kafka_would_take(watch, shop, stand_in):
    stand_in.awake.clear()
    for _ in range(4000):
        with shop.tool():
            pass
    stand_in.awake.set()
    assert watch.flush(60)
    assert len(stand_in.spans()) == 4000
    assert sum(map(len, stand_in.bodies)) > 1_000_000 > max(map(len, stand_in.bodies))


def test_nonsense_and_a_hang_up_on_the_signal_stream_lose_no_kill(watch, stand_in):
    with pytest.raises(RunKilled), watch.run() as run:
        stand_in.write(b': comment\n\ndata: {"id": 5}\n\ndata: \xff\n\n')
        stand_in.signal(run, "a_newer_action")
        stand_in.write(None)
        until(lambda: len(stand_in.streams) == 2)
        assert not run.killed
        stand_in.kill(run)


def test_a_receipt_is_sent_again_unless_it_is_refused_for_good(watch, stand_in, caplog):
    stand_in.answers = [(400, {}), (503, {})]
    with pytest.raises(RunKilled), watch.run() as run:
        stand_in.signal(run, "steer", hint="Try another way.")
        until(run.hint)
        stand_in.kill(run)
        assert [receipt["status"] for receipt in until(lambda: stand_in.receipts)] == ["stopped"]
    refused, unavailable = warnings(caplog)
    assert "400" in refused and "503" in unavailable
