"""The outbox and its couriers, against a real HTTP receiver."""

import threading
import time
from email.utils import formatdate

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client import REGISTRY, generate_latest

from spanwatch.alerts import stage
from spanwatch.alerts.delivery import outbox
from spanwatch.alerts.delivery.transport import retry_after
from spanwatch.control.records import Resend
from tests.alerts.bench import Bench, finding, trace_id
from tests.alerts.live import live
from tests.support.programs import free_port
from tests.support.waiting import until


def now(run=0, action="notify", **fields):
    return finding(run, action, time=time.time(), urgent=True, **fields)


def webhooks(sink, *names):
    return {name: {"type": "webhook", "url": f"{sink.url}/{name}"} for name in names}


def metric(name, **labels):
    return REGISTRY.get_sample_value(f"spanwatch_{name}", labels) or 0


def test_nothing_is_sent_before_it_is_saved():
    bench = Bench()
    alerts = bench.alerts
    alerts.apply([bench.found()], bench.now)
    assert alerts.urgent
    alerts.changes()
    assert not alerts.urgent
    alerts.apply([bench.found(agent="later")], bench.now)
    assert isinstance(alerts.outbox.next("hook", bench.now), float)
    alerts.saved()
    first = alerts.outbox.next("hook", bench.now)
    alerts.outbox.done(first)
    assert first.message.agent == "shop"
    assert isinstance(alerts.outbox.next("hook", bench.now), float)


def test_retries_keep_the_id_honour_retry_after_and_stay_in_order(sink):
    sink.script["/retry"] += [500, (429, {"Retry-After": "3"}, b"")]
    with live(destinations=webhooks(sink, "retry")) as host:
        host.apply(now(scope="fleet"))
        host.apply(now(scope="fleet", resolved=True))
        until(lambda: metric("deliveries_total", destination="retry", outcome="delivered") == 2)
        until(lambda: not any(key.startswith("outbox/") for key in list(host.disk)))
    posts = sink.posts
    assert [post.json["status"] for post in posts] == ["firing"] * 3 + ["resolved"]
    assert len({(post.headers["webhook-id"], post.body) for post in posts[:3]}) == 1
    assert posts[2].time - posts[1].time >= 3
    assert metric("deliveries_total", destination="retry", outcome="retried") == 2


def test_back_off_grows_with_jitter_up_to_a_limit():
    bench = Bench()
    bench.alerts.apply([bench.found()], bench.now)
    (item,) = bench.alerts.outbox.waiting["hook"].values()
    waits = []
    for item.tries in [*range(1, 8), 5000, 5000]:
        bench.alerts.outbox.postpone(item, "HTTP 500", 0, 0)
        waits.append(item.next_try)
    assert waits[:7] == sorted(waits[:7])
    assert 0.5 <= waits[0] <= 1
    assert 60 <= waits[-1] <= 120
    assert waits[-1] != waits[-2]


def test_retry_after_takes_seconds_or_a_date_within_reason():
    assert [retry_after(text) for text in ("7", "", "soon", "-5", "nan", "1e999", "9x")] == [7, 0, 0, 0, 0, 3600, 0]
    assert retry_after(formatdate(time.time() + 600, usegmt=True)) == pytest.approx(600, abs=60)


def test_a_hung_or_dead_destination_delays_no_other(sink):
    sink.standing["/hung"] = release = threading.Event()
    dead = {"dead": {"type": "webhook", "url": f"http://127.0.0.1:{free_port()}/"}}
    with live(destinations=dead | webhooks(sink, "hung", "good")) as host:
        host.apply(*(now(agent=f"agent-{n}") for n in range(5)))
        until(lambda: len(sink.at("/good")) == 5 and sink.at("/hung"))
        assert len(sink.at("/hung")) == 1
        until(lambda: metric("outbox_waiting", destination="dead") == 5)
    release.set()


def test_what_waits_is_sent_after_a_restart_under_the_same_id(sink):
    sink.standing["/a"], disk = 503, {}
    with live(disk=disk, destinations=webhooks(sink, "a")) as host:
        host.apply(now())
        until(lambda: sink.posts)
    sink.standing.clear()
    with live(disk=disk, destinations=webhooks(sink, "a")):
        until(lambda: sink.at("/a", 200))
    assert len({post.headers["webhook-id"] for post in sink.posts}) == 1


@pytest.mark.parametrize(
    ("kind", "status", "error"),
    [
        ("webhook", 400, "HTTP 400 invalid_payload"),
        ("webhook", 307, "HTTP 307 invalid_payload: redirects are not followed"),
        ("slack", 404, "HTTP 404 invalid_payload"),
    ],
)
def test_a_refusal_is_listed_and_can_be_sent_again_once(sink, kind, status, error):
    sink.script["/a"] += [(status, {"Location": f"{sink.url}/elsewhere"}, b"invalid_payload")] * 2
    with live(**{kind: f"{sink.url}/a"}) as host:
        host.apply(now())
        (item,) = until(lambda: host.failed)
        assert (item.destination, item.error) == (kind, error)

        request = Resend(id="1", notification_id=item.message.id, time=time.time())
        host.apply(request)
        until(lambda: len(sink.posts) == 2 and host.failed)
        host.apply(request, now(agent="marker"))
        until(lambda: sink.at("/a", 200))
        assert host.failed

        host.apply(Resend(id="2", notification_id=item.message.id, time=time.time()))
        until(lambda: len(sink.at("/a", 200)) == 2 and not host.failed)
    assert len(sink.posts) == len(sink.at("/a")) == 4
    assert sink.posts[3].body == sink.posts[0].body


def test_a_webhook_that_is_missing_during_a_deployment_is_tried_again(sink):
    sink.script["/a"] += [404]
    with live(destinations=webhooks(sink, "a")) as host:
        host.apply(now())
        until(lambda: sink.at("/a", 200))


def test_gone_switches_a_destination_off_until_a_reload(sink):
    sink.script["/a"] += [410]
    with live(destinations=webhooks(sink, "a")) as host:
        host.apply(now(), now(agent="mail"))
        until(lambda: len(host.failed) == 2)
        assert len(sink.posts) == 1
        host.configure(destinations=webhooks(sink, "a"))
        host.apply(now(agent="pay"))
        until(lambda: sink.at("/a", 200))


def test_a_url_is_sent_as_it_was_given_and_a_bad_request_harms_nothing_else(sink):
    path = "/run?sp=%2Ftriggers%2Fmanual&sig=a%2Bb"
    bad = {"type": "webhook", "url": sink.url.replace("//", "//u:p@"), "headers": {"Authorization": "x"}}
    with live(webhook=sink.url + path, destinations={"bad": bad}) as host:
        host.apply(now())
        until(lambda: sink.at(path) and host.failed)
    assert [item.error for item in host.failed] == ["its URL and headers do not make a valid request"]


def test_retries_end(sink):
    sink.standing["/a"] = 500
    with live(destinations=webhooks(sink, "a"), retry_seconds=0.4) as host:
        host.apply(now())
        (item,) = until(lambda: host.failed)
    assert item.error == f"HTTP 500, after {len(sink.posts)} tries"


def test_a_reload_moves_what_waits_to_a_corrected_url_and_lists_what_lost_its_destination(sink):
    sink.standing["/a"] = sink.standing["/b"] = (503, {"Retry-After": "3000"}, b"")
    with live(destinations=webhooks(sink, "a", "b")) as host:
        host.apply(now())
        until(lambda: all(item.error for queue in host.alerts.outbox.waiting.values() for item in queue.values()))
        until(lambda: len(sink.posts) == 2)
        host.configure(destinations={"a": webhooks(sink, "fixed")["fixed"]})
        until(lambda: sink.at("/fixed") and host.failed)
    assert [item.destination for item in host.failed] == ["b"]


def test_the_outbox_is_bounded_and_a_crowd_goes_last_and_is_dropped_first(monkeypatch):
    monkeypatch.setattr(outbox, "MOST_WAITING", 30)
    monkeypatch.setattr(outbox, "MOST_FAILED", 10)
    bench = Bench()
    crowd = [bench.found(agent=f"bot-{n}") for n in range(60)]
    bench.alerts.apply([*crowd, bench.found(detector="stall")], bench.now)
    bench.flush()
    assert (len(bench.messages), len(bench.alerts.outbox.failed)) == (30, 10)
    assert [message.detector for message in bench.messages].index("stall") == 10
    assert sum(key.startswith("outbox/") for key in bench.disk) == 10


def test_slack_gets_one_message_a_second_after_a_short_burst(sink):
    with live(slack=sink.url + "/slack") as host:
        started = time.time()
        host.apply(*(now(agent=f"agent-{n}") for n in range(7)))
        until(lambda: len(sink.posts) == 7)
    assert sink.posts[-1].time - started >= 1.99


def test_no_secret_shows_in_logs_errors_state_or_metrics(sink, caplog):
    caplog.set_level("DEBUG")
    secret = "T000/B000/hunter2hunter2"
    sink.standing[f"/{secret}"] = (404, {}, f"Cannot POST /{secret}".encode())
    closed = f"http://user:hunter2@127.0.0.1:{free_port()}/{secret}"
    destinations = {
        "echo": {"type": "slack", "url": f"{sink.url}/{secret}"},
        "closed": {"type": "webhook", "url": closed},
        "tls": {"type": "webhook", "url": f"{sink.url.replace('http', 'https')}/{secret}"},
        "apprise": {"type": "apprise", "url": f"{sink.url.replace('http', 'json')}/{secret}"},
    }
    with live(destinations=destinations, heartbeat={"url": closed}, retry_seconds=0.001) as host:
        host.apply(now())
        until(lambda: len(host.failed) == 4)
    assert "connection refused" in caplog.text
    shown = [caplog.text, host.failed, host.disk, generate_latest(), host.alerts.settings]
    assert "hunter2" not in repr(shown)


@pytest.mark.parametrize("status", [500, 400])
def test_the_heartbeat_stops_while_alerts_cannot_get_out(sink, monkeypatch, status):
    monkeypatch.setattr(stage, "_STUCK_SECONDS", 0.1)
    sink.standing["/a"] = status
    with live(destinations=webhooks(sink, "a"), heartbeat={"url": f"{sink.url}/beat", "seconds": 0.05}) as host:
        until(lambda: len(sink.at("/beat")) >= 2)
        skipped = metric("heartbeats_total", outcome="skipped")
        host.apply(now())
        until(lambda: metric("heartbeats_total", outcome="skipped") > skipped)
        beats = len(sink.at("/beat"))
        until(lambda: metric("heartbeats_total", outcome="skipped") > skipped + 3)
        assert len(sink.at("/beat")) == beats
        sink.standing.clear()
        host.apply(now(agent="mail"))
        until(lambda: len(sink.at("/beat")) > beats)


def test_the_heartbeat_stops_with_its_host(sink, monkeypatch):
    monkeypatch.setattr(stage, "_STALLED_SECONDS", 0.5)
    with live(heartbeat={"url": f"{sink.url}/beat", "seconds": 0.05}) as host:
        until(lambda: sink.posts)
        skipped, host.advancing = metric("heartbeats_total", outcome="skipped"), False
        until(lambda: metric("heartbeats_total", outcome="skipped") > skipped)


def test_findings_are_exported_once_each_into_their_own_traces(sink):
    sink.script["/v1/traces"] += [503]
    with live(finding_spans={"url": sink.url, "headers": {"x-team": "ml"}}) as host:
        kill = now(0, "kill", summary="ann@example.com loops", evidence={"repeats": 6, "share": 0.5, "huge": 10**30})
        host.apply(kill, kill, now(1, "record"), now(scope="fleet"))
        (post,) = until(lambda: sink.at("/v1/traces", 200))
    assert (post.headers["content-type"], post.headers["x-team"]) == ("application/x-protobuf", "ml")
    (scope,) = ExportTraceServiceRequest.FromString(post.body).resource_spans[0].scope_spans
    assert scope.scope.name == "spanwatch.findings"
    assert [(span.trace_id.hex(), span.parent_span_id.hex(), span.name) for span in scope.spans] == [
        (trace_id(0), kill.span_id, "spanwatch loop: kill"),
        (trace_id(1), kill.span_id, "spanwatch loop: record"),
    ]
    attributes = {item.key: item.value for item in scope.spans[0].attributes}
    assert attributes["spanwatch.finding.summary"].string_value == "[email] loops"
    assert attributes["spanwatch.finding.evidence.repeats"].int_value == 6
