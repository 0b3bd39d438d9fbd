"""Each destination's own format and limits."""

import base64
import json
import re
import subprocess
import time
import urllib.request
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from standardwebhooks import Webhook, WebhookVerificationError

from spanwatch.alerts.destinations import slack
from tests.alerts.bench import CONSOLE, VALIDATOR, Bench, finding
from tests.alerts.live import live
from tests.support.programs import free_port, require
from tests.support.waiting import until

NASTY = (
    "<!channel> <@U123> @here <https://evil.example|click> https://evil.example/x www.evil.example evil.com "
    "[a](//evil.example) *bold* `code` &lt; \x1b[31m\x00\r\n\u202e\ud800 "
)


def secret(seed: bytes) -> str:
    return "whsec_" + base64.b64encode(seed * 32).decode()


def outage(action="notify", **fields):
    return finding(0, action, time=time.time(), scope="fleet", subject="search", **fields)


def test_the_standardwebhooks_library_verifies_old_and_new_secrets_and_no_other(sink, tmp_path):
    (tmp_path / "keys").write_text(f"{secret(b'n')}\r\n{secret(b'o')}\r\n", "utf-8-sig")
    table = {"type": "webhook", "url": sink.url, "secret": {"file": str(tmp_path / "keys")}, "headers": {"X-Team": "a"}}
    with live(destinations={"signed": table}) as host:
        host.apply(finding(time=time.time(), agent="größe 🛒"))
        (post,) = until(lambda: sink.posts)
    for seed in (b"n", b"o"):
        body = Webhook(secret(seed)).verify(post.body, post.headers)
    with pytest.raises(WebhookVerificationError):
        Webhook(secret(b"x")).verify(post.body, post.headers)
    VALIDATOR.validate(body)
    assert (body["agent"], body["id"], post.headers["x-team"]) == ("größe 🛒", post.headers["webhook-id"], "a")


def texts(node):
    if isinstance(node, dict) and node.get("type") in ("plain_text", "mrkdwn"):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from texts(child)


def check_slack(payload, console):
    """Within Slack's limits, and with no markup but our own links."""

    def size(text):
        return len(text.encode("utf-16-le")) // 2

    assert len(payload["blocks"]) <= 50
    assert size(payload["text"]) <= 4000
    assert payload["mrkdwn"] is False
    for block in payload["blocks"]:
        assert len(block.get("fields", ())) <= 10
        assert all(0 < size(field["text"]) <= 2000 for field in block.get("fields", ()))
        if "text" in block:
            assert 0 < size(block["text"]["text"]) <= (150 if block["type"] == "header" else 3000)
    for node in [{"type": "plain_text", "text": payload["text"]}, *texts(payload["blocks"])]:
        if node["type"] == "mrkdwn":
            assert re.fullmatch(rf"<{console}/[^<>|\s]*\|[A-Za-z ]+>", node["text"])
        else:
            live_text = r"[<>]|&(?!amp;|lt;|gt;)|@\w|://|www\.\w|evil\.com\b|\]\(|[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]"
            assert not re.search(live_text, node["text"])


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.lists(st.sampled_from([*NASTY.split(" "), " ", "&", "😀"]) | st.text(max_size=5)).map("".join))
@example(NASTY)
@example("&")
@example("😀")
def test_text_from_spans_is_only_text_in_slack_and_within_its_limits(text):
    for name in (text, text * (100_000 // max(len(text), 1))):
        bench = Bench()
        many = {f"{n}{name}": name for n in range(40)}
        fields = dict.fromkeys(("agent", "subject", "summary", "advice", "tool", "run_id"), name)
        bench.kill(id="a", **fields, evidence=many, dimensions=many, custom=True, withheld="fuse")
        bench.wait(600, step=600)
        assert len(bench.messages) == 2
        for message in bench.messages:
            check_slack(json.loads(json.dumps(slack.payload(message))), CONSOLE)


def test_slack_shows_what_a_person_needs():
    bench = Bench()
    words = {"summary": "db.query ran 6 times <!channel>", "advice": "Fix it.", "evidence": {"same_calls": 6}}
    bench.kill(**words, cost_usd=12.5, custom=True)
    shown = [node["text"] for node in texts(slack.payload(bench.messages[0])["blocks"])]
    assert [text for text in shown if not text.startswith("<http")] == [
        "🚨 loop in shop, kill sent",
        "db.query ran 6 times &lt;!channel&gt;\nA kill was sent; the agent has yet to confirm it.",
        "Cost so far: $12.50",
        "same calls: 6",
        "What to do: Fix it.",
    ]


def test_pagerduty_gets_a_trigger_and_its_resolve(sink):
    sink.standing["/"] = 202
    with live(destinations={"pd": {"type": "pagerduty", "routing_key": "k" * 32, "url": sink.url}}) as host:
        host.apply(outage(summary="@a" * 1000, agent=""))
        host.apply(outage(agent="", resolved=True))
        until(lambda: len(sink.posts) == 2)
    trigger, resolve = (post.json for post in sink.posts)
    assert resolve == {"routing_key": "k" * 32, "dedup_key": trigger["dedup_key"], "event_action": "resolve"}
    assert (trigger["event_action"], trigger["payload"]["severity"]) == ("trigger", "warning")
    assert (len(trigger["payload"]["summary"]) <= 1024, trigger["payload"]["source"]) == (True, "spanwatch")
    assert trigger["links"][0]["href"].startswith(CONSOLE)


@pytest.fixture
def alertmanager(sink, tmp_path):
    """A real one, which passes its alerts on to the sink."""
    config = {
        "route": {"receiver": "sink", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"},
        "receivers": [{"name": "sink", "webhook_configs": [{"url": f"{sink.url}/am", "send_resolved": True}]}],
    }
    (tmp_path / "am.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={tmp_path}/am.yml", f"--storage.path={tmp_path}", f"--web.listen-address={address}"]
    with subprocess.Popen([require("prometheus-alertmanager"), *flags, "--cluster.listen-address="]) as process:
        yield f"http://{address}"
        process.terminate()


def test_a_real_alertmanager_whose_clock_is_behind_shows_an_alert_firing_escalated_and_resolved(
    alertmanager, sink, monkeypatch
):
    monkeypatch.setattr(
        "spanwatch.alerts.destinations.alertmanager.clock", SimpleNamespace(now=lambda: time.time() + 20)
    )

    def active():
        with urllib.request.urlopen(f"{alertmanager}/api/v2/alerts") as response:
            return json.load(response)

    def told(status):
        return {
            alert["labels"]["severity"] for p in sink.posts for alert in p.json["alerts"] if alert["status"] == status
        }

    table = {"type": "alertmanager", "url": alertmanager, "labels": {"team": "ml"}}
    with live(destinations={"am": table}, update_seconds=0.1) as host:
        host.apply(outage(summary="<!channel> is down"))
        until(lambda: told("firing"))
        (alert,) = active()
        assert alert["labels"].items() >= {"alertname": "loop", "agent": "shop", "team": "ml"}.items()
        assert "<" not in alert["annotations"]["summary"]
        assert alert["generatorURL"].startswith(CONSOLE)

        host.apply(outage(id="worse", severity="critical"))
        until(lambda: told("firing") == {"warning", "critical"})
        assert [alert["labels"]["severity"] for alert in active()] == ["critical"]

        host.apply(outage(resolved=True))
        until(lambda: told("resolved") == {"warning", "critical"})
        assert active() == []


def test_only_alertmanager_is_reminded_of_a_firing_incident():
    bench = Bench(destinations={"am": {"type": "alertmanager", "url": "http://am.invalid"}}, slack="http://s.invalid")
    bench.apply(bench.outage())
    bench.wait(200)
    assert [message.event for message in bench.to("am")] == ["opened", "refreshed", "refreshed", "refreshed"]
    assert len(bench.to("slack")) == 1


def test_apprise_carries_it_to_other_services(sink):
    sink.script["/chat"] += [500]
    with live(destinations={"x": {"type": "apprise", "url": sink.url.replace("http", "json") + "/chat"}}) as host:
        host.apply(finding(0, "kill", time=time.time(), summary="<!channel> @everyone"))
        (post,) = until(lambda: sink.at("/chat", 200))
    assert (post.json["title"], post.json["type"]) == ("loop in shop, kill sent", "failure")
    assert not re.search("<|@everyone", post.json["message"])
    assert f"{CONSOLE}/runs/" in post.json["message"]


def test_a_kafka_destination_without_kafka_says_so():
    with live(destinations={"bus": {"type": "kafka", "topic": "alerts"}}) as host:
        host.apply(finding(time=time.time()))
        (item,) = until(lambda: host.failed)
    assert "--kafka" in item.error
