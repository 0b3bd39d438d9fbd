"""What reaches a channel that people read, and what waits for its digest."""

import random
import re

import pytest

from spanwatch.alerts.incidents import quiet
from spanwatch.control.newcomers import RUNS, WEEK
from spanwatch.control.records import Erasure, FindingRecord, Recurrence, digest
from spanwatch.detectors import Detector, Finding
from spanwatch.settings import Settings
from spanwatch.streams.replay import Replay
from spanwatch.testing import Trace
from tests.alerts.bench import START, Bench, hook, receipt, trace_id

HOUR, DAY = 3600, 86400  # START is at 08:00 UTC, an hour before the digest
SLACK = {"type": "slack", "url": "http://slack.invalid/"}
PAGER = {"type": "pagerduty", "routing_key": "k" * 32}
ONLY_NOTIFY = {"detector": "loop", "max_action": "notify"}


def channels(**settings):
    return Bench(destinations={"slack": SLACK, "pager": PAGER, "hook": hook("hook")}, **settings)


def events(bench, destination):
    return [message.event for message in bench.to(destination)]


def test_single_runs_wait_for_a_digest_that_pages_nobody_and_a_webhook_hears_as_ever():
    bench = channels()
    for run in range(3):
        bench.apply(bench.found(run), bench.found(run))
    bench.apply(bench.found(0, "steer"), bench.found(7, agent="mail", detector="truncation"))
    bench.restart()
    bench.wait(3 * DAY, step=600)
    (message,) = bench.to("slack")
    assert (message.status, message.title) == ("digest", "Daily digest: 4 findings that could wait")
    assert message.notes == [
        "loop in shop, 3 times. The latest: Run 2 repeats itself.",
        "truncation in mail, 1 time. The latest: Run 7 repeats itself.",
    ]
    assert message.timestamp.timestamp() == START + HOUR
    assert events(bench, "pager") == []
    assert events(bench, "hook").count("opened") == events(bench, "hook").count("resolved") == 2


def test_there_is_one_digest_a_day_whatever_the_restarts_and_it_counts_each_finding_once():
    bench, rng = Bench(destinations={"slack": SLACK}, digest_hour=0), random.Random(1)
    for run in range(7 * 24):
        found = bench.found(run)
        bench.apply(found)
        if rng.random() < 0.2:
            bench.restart()
            bench.apply(found)
        bench.wait(HOUR, step=HOUR)
    bench.wait(2 * DAY, step=HOUR)
    assert [message.count for message in bench.messages] == [16, *[24] * 6, 8]
    assert bench.incidents[0].muted == "it is about single runs, and can wait for the daily digest"


def test_a_key_on_each_destination_chooses():
    calm = hook("calm") | {"quiet": True}
    bench = Bench(destinations={"loud": SLACK | {"quiet": False}, "calm": calm})
    bench.apply(bench.found())
    bench.wait(DAY, step=600)
    assert (events(bench, "loud"), events(bench, "calm")) == (["opened", "resolved"], ["digest"])


@pytest.mark.parametrize(
    "fields",
    [
        {"scope": "fleet"},
        {"action": "kill"},
        {"action": "kill", "withheld": "shadow"},
        {"detector": "budget"},
        {"detector": "quality"},
        {"custom": True},
        {"urgent": True},
        {"newcomer": True},
    ],
)
def test_what_cannot_wait_goes_at_once_and_is_in_no_digest(fields):
    bench = channels()
    bench.apply(bench.found(**fields))
    assert events(bench, "slack") == events(bench, "pager") == ["opened"]
    bench.wait(DAY, step=HOUR)
    assert "digest" not in events(bench, "slack")


def test_a_route_that_names_a_detector_asks_for_its_findings():
    routes = [
        {"match": {"detector": "loop"}, "to": "pager", "continue": True},
        {"match": {"detector": "*"}, "to": "slack"},
    ]
    bench = channels(routes=routes)
    bench.apply(bench.found())
    assert (events(bench, "pager"), events(bench, "slack")) == (["opened"], [])


def test_a_run_that_comes_to_be_killed_leaves_the_digest_and_a_chat_needs_no_resolved():
    bench = channels()
    bench.apply(bench.found())
    bench.apply(receipt(bench.kill()))
    bench.wait(DAY, step=300)
    assert events(bench, "slack") == ["opened", "updated"]
    assert events(bench, "pager") == ["opened", "updated", "resolved"]


def test_runs_that_can_wait_neither_update_a_page_nor_keep_it_open():
    bench = channels()
    for run in range(20):
        bench.apply(bench.found(run, urgent=run in (0, 10)))
        bench.wait(120, step=60)
        bench.restart()
    assert events(bench, "pager") == ["opened", "resolved"] * 2
    assert [(message.event, message.count) for message in bench.to("slack")] == [("opened", 1)] * 2
    assert len({message.id for message in bench.messages}) == len(bench.messages)
    assert [(incident.status, incident.count, incident.muted) for incident in bench.incidents] == [("firing", 20, "")]


def test_of_a_newcomer_only_the_first_of_each_kind_in_a_day_goes_at_once():
    bench = Bench(destinations={"slack": SLACK})
    for hour in range(30):
        bench.apply(*(bench.found(hour, detector=name, newcomer=True) for name in ("loop", "truncation")))
        bench.wait(60, step=60)
        bench.apply(bench.found(hour, "steer", newcomer=True))
        bench.wait(HOUR - 60, step=HOUR - 60)
        bench.restart()
    at_once = [(round(time / HOUR), each.detector) for time, _, each in bench.sent if each.status != "digest"]
    assert at_once == [(0, "loop"), (0, "truncation"), (24, "loop"), (24, "truncation")]


def test_a_silenced_finding_is_in_no_digest():
    bench = Bench(destinations={"slack": SLACK})
    bench.silence(60, agent="shop")
    bench.apply(bench.found())
    bench.wait(DAY, step=HOUR)
    assert bench.messages == []


def test_the_digest_is_bounded_and_loses_no_count(monkeypatch):
    monkeypatch.setattr(quiet, "MOST_LINES", 20)
    monkeypatch.setattr(quiet, "MOST_KINDS", 20)
    bench = Bench(destinations={"slack": SLACK})
    bench.apply(*(bench.found(run, agent=f"bot-{run}", newcomer=run % 2 == 0) for run in range(90)))
    assert [sum(key.startswith(table) for key in bench.disk) for table in ("digest/", "told/")] == [21, 20]
    bench.wait(2 * DAY, step=HOUR)
    (message,) = (each for each in bench.messages if each.status == "digest")
    assert (message.count, message.notes[-1]) == (45, "And 11 more.")
    assert not bench.disk


def test_erasure_reaches_the_digest():
    bench = Bench(destinations={"slack": SLACK})
    bench.apply(bench.found(detector="cost_spike", summary="A lot for acme.", dimensions={"tenant": "acme"}))
    bench.apply(Erasure(id="e", dimension="tenant", digest=digest("tenant", "acme"), author="ops", time=START + 1))
    assert not any(b"acme" in value for value in bench.disk.values())
    bench.wait(DAY, step=HOUR)
    assert bench.messages[0].notes == ["cost_spike in shop, 1 time. The latest: [erased]"]


def test_an_incident_lists_the_run_that_ignores_its_kill_and_ends_with_its_runs_whole_cost():
    bench = Bench()
    first = bench.kill(0, cost_usd=1.0)
    bench.apply(receipt(first, "ignored"))
    for run in range(1, 40):
        bench.apply(receipt(bench.kill(run), "unheard" if run % 3 else "stopped"))
    assert trace_id(0) in bench.incidents[0].trace_ids
    bench.wait(700, step=100)
    sent, last = len(bench.sent), bench.found(0, "kill", cost_usd=9.0, summary="")
    bench.apply(Recurrence(id=last.id, finding=last, time=bench.now, ended=True))
    assert [(incident.status, incident.cost_usd) for incident in bench.incidents] == [("resolved", 9.0)]
    assert len(bench.sent) == sent


class Refunds(Detector):
    def on_step(self, run, step):
        return Finding("A refund.", evidence={"refund_usd": 30}) if step.name == "refund" else None


def rehearse(bad, *, runs=250, later=0, **settings):
    """What Slack gets of one bad run that follows some good ones, and the run's findings."""
    replay = Replay(Settings(**settings))
    rehearsal = replay.rehearse()
    starts = [START + 2 * HOUR + 30 * number for number in range(runs + 1)]
    traces = [paying(1, start) for start in starts[:-1]]
    bad.start = starts[-1] + 60 + later
    results = list(replay.run(replay.intake.protobuf(each.protobuf(), None).steps for each in [*traces, bad]))
    found = [each for each in results if isinstance(each, FindingRecord) and each.action != "record"]
    return list(rehearsal.posts()), [each for each in found if each.scope == "run"]


def paying(times, start=None):
    trace = Trace("shop", start=start)
    for number in range(times):
        trace.turn("send_payment", {"order": 7}, {"payment": f"P-{number}", "status": "pending"})
    return trace.answer().end()


def looping(turns, tokens=1000, model="gpt-4o"):
    trace = Trace("shop")
    for _ in range(turns):
        trace.model(model, input_tokens=tokens).tool("search", {"order": 7}, ["Order 17", "Order 70"])
    return trace.answer().end()


def spending(turns, model="gpt-4o"):
    """About $0.25 and 100,000 tokens a turn."""
    trace = Trace("shop")
    for page in range(turns):
        trace.model(model, input_tokens=100_000).tool("fetch", {"page": page}, f"The text of page {page}")
    return trace.answer().end()


def about(posts, detector):
    return [post for post in posts if post.detector == detector]


@pytest.mark.parametrize(("runs", "later", "heard"), [(RUNS - 1, 0, 1), (RUNS, 0, 0), (RUNS, WEEK, 1), (0, 0, 1)])
def test_a_newcomer_is_an_agent_with_fewer_than_100_runs_in_the_past_week(runs, later, heard):
    posts, found = rehearse(looping(12), runs=runs, later=later, policy=[ONLY_NOTIFY])
    assert about(found, "loop")
    assert len(about(posts, "loop")) == heard


@pytest.mark.parametrize(
    ("detector", "cheap", "costly", "settings"),
    [
        ("cost_spike", spending(30), spending(45), {}),
        ("cost_spike", spending(3), spending(6), {"alerts": {"harm_usd": 1}}),
        ("cost_spike", spending(35, "homemade"), spending(45, "homemade"), {}),
        ("loop", looping(30, 100_000), looping(45, 100_000), {"policy": [ONLY_NOTIFY]}),
    ],
)
def test_a_run_that_was_found_cheap_is_heard_of_once_it_does_harm(detector, cheap, costly, settings):
    posts, found = rehearse(cheap, **settings)
    assert about(found, detector)
    assert posts == []
    posts, found = rehearse(costly, **settings)
    assert not about(found, detector)[0].urgent
    (post,) = about(posts, detector)
    assert re.search(r"\$10\.\d|\$1\.\d|4,0\d\d,\d{3} tokens", post.text)
    assert not re.search(r"^(pattern|repeats|driver|times p99):", post.text, re.MULTILINE)


@pytest.mark.parametrize(
    ("detector", "bad", "settings"),
    [
        ("refunds", Trace("shop").turn("refund", {}, "ok").answer().end(), {"load": [f"{__name__}:Refunds"]}),
        ("loop", paying(2), {"detectors": {"loop": {"tools": {"send_payment": "proof"}}}}),
        (
            "quality",
            Trace("shop").answer().score("right", 0.1).end(),
            {"detectors": {"quality": {"floors": {"right": 0.5}}}},
        ),
        (
            "stall",
            Trace("shop").turn("fetch", {}, "A page").wait(200).answer().end(),
            {"detectors": {"stall": {"action": "notify", "seconds": 60}}},
        ),
        ("cost_spike", spending(3), {"policy": [{"detector": "cost_spike", "raise_to": "steer"}]}),
    ],
)
def test_what_the_user_asked_for_is_heard(detector, bad, settings):
    (post,) = about(rehearse(bad, **settings)[0], detector)
    assert ("refund usd: 30" in post.text) == (detector == "refunds")


@pytest.mark.parametrize(("times", "heard"), [(2, 0), (3, 1)])
def test_an_action_that_the_agent_never_repeats_is_heard_when_it_is_repeated(times, heard):
    assert len(about(rehearse(paying(times))[0], "loop")) == heard
