"""Feishu, DingTalk and WeCom, against stand-ins that check and reject as their documentation says."""

import base64
import hashlib
import hmac
import json
import time
from urllib.parse import parse_qs, urlsplit

import pytest
from pydantic import ValidationError

from spanwatch.alerts.destinations.bots import _sign
from spanwatch.alerts.destinations.loading import build_destination
from spanwatch.alerts.pace import Bucket
from spanwatch.alerts.settings import AlertSettings
from spanwatch.common.errors import UserError
from tests.alerts.bench import CONSOLE, finding
from tests.alerts.live import live
from tests.support.waiting import until

SECRET, KEYWORD = "SEC0123456789", "监控"
PATHS = {
    "feishu": "/open-apis/bot/v2/hook/t0ken",
    "dingtalk": "/robot/send?access_token=t0ken",
    "wecom": "/cgi-bin/webhook/send?key=t0ken",
}
KEYS = {
    "feishu": {"secret": SECRET, "keyword": KEYWORD},
    "dingtalk": {"secret": SECRET, "keyword": KEYWORD},
    "wecom": {},
}
TOO_FAST = {"feishu": {"code": 11232}, "dingtalk": {"errcode": 410100}, "wecom": {"errcode": 45009}}


def signature(key, text):
    return base64.b64encode(hmac.new(key.encode(), text.encode(), hashlib.sha256).digest()).decode()


def feishu(path, body):
    sent = json.loads(body)
    seconds = sent.get("timestamp", "0")
    if path != PATHS["feishu"]:
        return {"code": 19001, "msg": "param invalid: incoming webhook access token invalid"}
    if len(body) > 20_000 or sent["msg_type"] != "text":
        return {"code": 9499, "msg": "Bad Request"}
    if abs(time.time() - int(seconds)) > 3600 or sent["sign"] != signature(f"{seconds}\n{SECRET}", ""):
        return {"code": 19021, "msg": "sign match fail or timestamp is not within one hour from current time"}
    return {"code": 0} if KEYWORD in sent["content"]["text"] else {"code": 19024, "msg": "Key Words Not Found"}


def dingtalk(path, body):
    query, sent = parse_qs(urlsplit(path).query), json.loads(body)
    (milliseconds,) = query.get("timestamp", ["0"])
    if query["access_token"] != ["t0ken"]:
        return {"errcode": 400101, "errmsg": f"access_token {query['access_token']} is not exist"}
    if len(body) > 20_000 or sent["msgtype"] != "text":
        return {"errcode": 400105}
    if abs(time.time() * 1000 - int(milliseconds)) > 3_600_000:
        return {"errcode": 310000, "errmsg": "invalid timestamp"}
    if query["sign"] != [signature(SECRET, f"{milliseconds}\n{SECRET}")]:
        return {"errcode": 310000, "errmsg": "sign not match"}
    return {"errcode": 0 if KEYWORD in sent["text"]["content"] else 310000}


def wecom(path, body):
    sent = json.loads(body)
    if path != PATHS["wecom"]:
        return {"errcode": 93000, "errmsg": f"invalid webhook url {path}"}
    return {"errcode": 0 if sent["msgtype"] == "text" and len(sent["text"]["content"].encode()) <= 2048 else 40058}


def send(sink, kind, stand_in, path=None, **keys):
    """Sends one long, hostile alert. Returns its notification if that was not delivered."""
    sink.judge = lambda path, body: (200, {}, json.dumps(stand_in(path, body)).encode())
    words = {"summary": '<at user_id="all"></at> <@all> ' + "循环" * 300, "advice": "回滚" * 300}
    dimensions = {f"维度{number}": '"值\\' * 60 for number in range(12)}
    with live(destinations={"bot": {"type": kind, "url": sink.url + (path or PATHS[kind])} | keys}) as host:
        host.apply(finding(time=time.time(), urgent=True, dimensions=dimensions, **words))
        outbox = host.alerts.outbox
        until(lambda: sink.posts and (outbox.undelivered() or not outbox.waiting["bot"]))
        return next(iter(outbox.undelivered()), None)


BOTS = pytest.mark.parametrize("bot", [feishu, dingtalk, wecom])


@BOTS
def test_a_bot_takes_a_long_alert_as_text_with_its_link(sink, bot):
    assert send(sink, bot.__name__, bot, **KEYS[bot.__name__]) is None
    (post,) = sink.posts
    text = post.json["content"]["text"] if bot is feishu else post.json["text"]["content"]
    assert text.startswith("loop in shop")
    assert "<" not in text
    assert "@all" not in text
    assert f"Open the incident: {CONSOLE}/incidents/" in text
    assert "What to do: 回滚" in text


@pytest.mark.parametrize(
    ("bot", "change", "words"),
    [
        (feishu, {"secret": "wrong"}, "19021: check `secret`"),
        (feishu, {"keyword": ""}, "19024: set `keyword`"),
        (dingtalk, {"secret": "wrong"}, "310000: its security settings"),
        (dingtalk, {"path": "/robot/send?access_token=pr1vate"}, "400101: no such bot"),
        (wecom, {"path": "/cgi-bin/webhook/send?key=pr1vate"}, "93000: no such bot"),
    ],
)
def test_a_rejection_in_a_200_is_a_failure_with_its_cure(sink, bot, change, words):
    item = send(sink, bot.__name__, bot, **KEYS[bot.__name__] | change)
    assert item.failed
    assert words in item.error
    assert "pr1vate" not in item.error


@pytest.mark.parametrize(("kind", "answer"), [*TOO_FAST.items(), ("wecom", "a proxy's page"), ("feishu", {})])
def test_a_rate_limit_or_a_strange_answer_is_tried_again(sink, kind, answer):
    item = send(sink, kind, lambda path, body: answer)
    assert (item.failed, item.tries) == (0, 1)


@pytest.mark.parametrize(("kind", "most", "seconds"), [("dingtalk", 20, 60), ("wecom", 20, 60), ("feishu", 5, 1)])
def test_a_bot_is_quiet_and_kept_within_its_rate(kind, most, seconds):
    bot = build_destination({"type": kind, "url": "https://bot.invalid" + PATHS[kind]})
    bucket, times = Bucket(5, bot.per_second), [0.0]
    for _ in range(200):
        times.append(bucket.ready_at(times[-1]))
        assert bucket.take(times[-1])
    assert min(late - early for early, late in zip(times[1:], times[1 + most :], strict=False)) > seconds
    assert bot.quiet


def test_feishus_signature_is_that_of_its_own_sample():
    assert _sign("100\ndemo", "") == "jquNHnVOwmDRfw+vqTIrY5dooJAgi5EcRtLsQE4wfXg="


@pytest.mark.parametrize("kind", PATHS)
@pytest.mark.parametrize("wrong", ["webhook", "slack"])
def test_a_bots_url_is_refused_as_anything_else_with_the_cure(kind, wrong):
    url = "https://bot.invalid" + PATHS[kind]
    for table in ({wrong: url}, {"destinations": {"team": {"type": wrong, "url": url}}}):
        with pytest.raises(ValidationError, match=f'type = "{kind}"'):
            AlertSettings.model_validate(table)
    with pytest.raises(UserError, match=f'--{wrong} .*type = "{kind}"') as refusal:
        AlertSettings().with_urls([url] * (wrong == "webhook"), [url] * (wrong == "slack"))
    assert "t0ken" not in str(refusal.value)


def test_an_old_apprise_is_refused_for_these_bots_alone(monkeypatch):
    monkeypatch.setattr("apprise.__version__", "1.9.4")
    with pytest.raises(ValidationError, match=r"Apprise 2\.5"):
        build_destination({"type": "apprise", "url": "feishu://abc123"})
    assert build_destination({"type": "apprise", "url": "json://localhost"}).quiet
