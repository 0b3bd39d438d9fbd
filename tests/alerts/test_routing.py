"""Routes and silences."""

import pytest
from msgspec.structs import replace

from spanwatch.alerts.matching import labels_of
from tests.alerts.bench import Bench, finding, hook, trace_id

DESTINATIONS = {name: hook(name) for name in ("pager", "acme", "rest", "log")}
ROUTES = [
    {"match": {"action": "kill", "agent": ["shop*", "pay[1]"]}, "to": "pager", "continue": True},
    {"match": {"detector": "stall"}, "to": []},
    {"match": {"dimension": {"tenant": "acme"}}, "to": ["acme"]},
    {"match": {"severity": ["warning", "critical"]}, "to": ["rest"]},
]


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({}, ["rest", "log"]),
        ({"action": "kill"}, ["pager", "rest", "log"]),
        ({"action": "kill", "agent": "pay[1]"}, ["pager", "rest", "log"]),
        ({"action": "kill", "agent": "pay1"}, ["rest", "log"]),
        ({"detector": "stall"}, ["log"]),
        ({"dimensions": {"tenant": "acme"}}, ["acme", "log"]),
        ({"severity": "info"}, ["log"]),
    ],
)
def test_routes(fields, names):
    settings = Bench(destinations=DESTINATIONS, routes=ROUTES).settings
    assert settings.route(labels_of(finding(time=0, **fields))) == names


def test_a_destination_hears_only_of_the_runs_that_are_routed_to_it():
    bench = Bench(destinations=DESTINATIONS, routes=ROUTES)
    bench.apply(bench.found(0, dimensions={"tenant": "acme"}), bench.found(1, dimensions={"tenant": "zed"}))
    bench.wait(5)
    bench.kill(1, dimensions={"tenant": "zed"})
    assert [(moment, m.event) for moment, name, m in bench.sent if name == "pager"] == [(5, "opened")]
    bench.wait(700, step=5)
    assert [(m.status, m.trace_ids, m.action) for m in bench.to("acme")] == [
        (status, [trace_id(0)], "notify") for status in ("firing", "resolved")
    ]
    assert [bench.to(name)[-1].count for name in DESTINATIONS] == [1, 1, 1, 2]
    assert len({message.incident_id for message in bench.messages}) == 1


def test_an_incident_that_goes_nowhere_says_so():
    bench = Bench(routes=[{"match": {"agent": "mail"}, "to": "hook"}])
    bench.apply(bench.found())
    assert (bench.messages, bench.incidents[0].muted) == ([], "no destination takes it")


def test_a_silence_mutes_only_what_it_matches_and_only_until_it_ends():
    bench = Bench()
    bench.silence(100, agent="sh*", detector="loop")
    bench.restart()
    bench.apply(bench.found(0), bench.found(1, detector="stall"))
    assert [message.detector for message in bench.messages] == ["stall"]
    assert bench.incidents[0].muted == "silenced by ops: deploy"
    bench.wait(100)
    assert (bench.timeline[-1], bench.messages[-1].detector, bench.incidents[0].muted) == ((100, "opened"), "loop", "")


def test_an_incident_that_begins_and_ends_in_a_silence_is_never_sent():
    bench = Bench()
    bench.silence(1000, agent="shop")
    bench.kill()
    bench.wait(2000, step=10)
    assert (bench.messages, bench.incidents[0].status) == ([], "resolved")


def test_whoever_heard_of_the_start_hears_of_the_end_despite_a_silence():
    bench = Bench()
    bench.apply(bench.found(0))
    bench.silence(1000, agent="shop")
    bench.apply(bench.found(1))
    bench.wait(600, step=10)
    assert bench.timeline == [(0, "opened"), (600, "resolved")]


def test_a_silenced_tenant_neither_hides_another_nor_causes_updates():
    bench = Bench()
    bench.silence(1000, **{"dimension.tenant": "acme"})
    acme = {"dimensions": {"tenant": "acme"}}
    bench.apply(bench.found(0, "kill", **acme), bench.found(1), bench.found(2, **acme))
    bench.kill(3, **acme)
    bench.wait(200)
    assert [(m.summary, m.trace_ids, m.action) for m in bench.messages] == [
        ("Run 1 repeats itself.", [trace_id(1)], "notify")
    ]


def test_a_repeat_does_not_bring_back_a_silence_that_was_ended():
    bench = Bench()
    silence = bench.silence(1000, agent="shop")
    bench.wait(1)
    bench.apply(replace(silence, time=bench.now, until=bench.now))
    bench.restart()
    bench.apply(silence, bench.found())
    assert len(bench.messages) == 1


@pytest.mark.parametrize("name", ["bot of ann@example.com", "bot of [email]"])
def test_a_silence_takes_a_name_as_it_is_or_as_alerts_show_it(name):
    bench = Bench()
    bench.silence(100, agent=name)
    bench.apply(bench.found(agent="bot of ann@example.com"))
    assert bench.messages == []
