"""Timelines: findings in, messages out."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from spanwatch.alerts.incidents import admission, incidents
from spanwatch.common.errors import UserError
from spanwatch.control.records import Incident, Receipt
from tests.alerts.bench import CONSOLE, SCHEMA, Bench, receipt, signal, trace_id


def test_the_first_message_goes_at_once_and_says_all_that_is_known():
    bench = Bench(trace_url="https://jaeger.test/trace/{trace_id}?uiFind={span_id}")
    facts = {"advice": "Fix it.", "evidence": {"repeats": 6}, "cost_usd": 0.25, "tokens": 900, "run_id": "beef"}
    steps = [bench.found(0, action, **facts) for action in ("notify", "steer", "kill")]
    bench.apply(*steps, *map(signal, steps[1:]))

    (message,) = bench.messages
    assert (message.status, message.action, message.severity, message.count) == ("firing", "kill", "critical", 1)
    assert message.title == "loop in shop, kill sent"
    assert (message.cost_usd, message.tokens, message.trace_ids) == (0.25, 900, [trace_id(0)])
    for part in ("A kill was sent", "Cost so far: $0.25", "What to do: Fix it."):
        assert part in message.text()
    assert (message.evidence, message.details) == ({"repeats": 6}, ["Cost so far: $0.25", "Tokens: 900"])
    assert message.links == {
        "incident": f"{CONSOLE}/incidents/{bench.incidents[0].id}",
        "run": f"{CONSOLE}/runs/{trace_id(0)}?run=beef",
        "trace": f"https://jaeger.test/trace/{trace_id(0)}?uiFind=00000000000000ab",
    }
    assert set(SCHEMA["properties"]) == set(SCHEMA["required"]) == set(message.__struct_fields__)


def test_what_is_only_recorded_never_alerts():
    bench = Bench()
    bench.apply(bench.found(action="record"))
    bench.wait(60)
    assert bench.messages == bench.incidents == []


def test_updates_get_ever_rarer_and_a_resolution_comes_last():
    bench = Bench()
    for run in range(100):
        bench.apply(bench.found(run))
        bench.wait(30, step=10)
    bench.wait(600, step=10)
    updates = [(moment, "updated") for moment in (30, 150, 630, 2550)]
    assert bench.timeline == [(0, "opened"), *updates, (3570, "resolved")]
    assert (bench.messages[-1].count, bench.messages[-1].trace_ids) == (100, [trace_id(99 - n) for n in range(5)])
    assert [(incident.status, incident.count) for incident in bench.incidents] == [("resolved", 100)]
    assert len({message.id for message in bench.messages}) == 6


def test_agents_detectors_and_subjects_have_incidents_of_their_own():
    bench = Bench()
    bench.apply(bench.found(), bench.found(agent="mail"), bench.found(detector="stall"), bench.found(subject="x"))
    assert len({message.incident_id for message in bench.messages}) == 4


def test_a_thousand_loops_in_a_minute_give_at_most_five_messages_whatever_becomes_of_them():
    bench = Bench()
    for run in range(1000):
        bench.apply(bench.found(run))
        found = bench.kill(run, withheld="fuse" if run // 100 % 2 else "")
        if run % 7 == 0 and not found.withheld:
            bench.apply(receipt(found, "ignored" if run % 2 else "stopped"))
        bench.wait(0.06, step=0.06)
    bench.wait(3600, step=5)
    assert len(bench.messages) <= 5
    assert all(later[0] - earlier[0] >= 30 for earlier, later in pairwise(bench.timeline[1:]))
    last = bench.messages[-1]
    assert (last.status, last.count, last.outcomes["fuse"]) == ("resolved", 1000, 500)


def test_an_escalation_and_its_receipt_merge_into_one_update_that_does_not_wait():
    bench = Bench()
    bench.apply(bench.found(cost_usd=0.1))
    bench.wait(2)
    bench.apply(receipt(bench.kill(cost_usd=0.3)))
    bench.wait(100)
    assert bench.timeline == [(0, "opened"), (2, "updated")]
    update = bench.messages[1]
    assert (update.count, update.outcomes, update.cost_usd) == (1, {"stopped": 1}, 0.3)
    assert (update.previous_severity, update.severity) == ("warning", "critical")


@pytest.mark.parametrize(
    ("withheld", "words"),
    [("shadow", "would have been stopped"), ("paused", "paused"), ("spared", "spared"), ("stale", "too late")],
)
def test_a_withheld_kill_says_why_and_is_never_unheard(withheld, words):
    bench = Bench()
    bench.order("pause")
    bench.kill(withheld=withheld)
    bench.wait(100)
    (message,) = bench.messages
    assert words in message.text()
    assert "kill was sent" not in message.text()


def test_the_fuse_is_announced_soon_even_in_an_old_incident_and_so_is_its_end():
    bench = Bench()
    for run in range(30):
        bench.apply(receipt(bench.kill(run)))
        bench.wait(30, step=10)
    held = bench.kill(30, withheld="fuse")
    bench.wait(10)
    assert bench.messages[-1].fuse == "withholding"
    assert "the fuse is withholding kills" in bench.messages[-1].title

    released = replace(held, withheld="")
    bench.apply(released, signal(released), receipt(released), held)
    bench.wait(300, step=10)
    last = bench.messages[-1]
    assert (last.fuse, last.outcomes) == ("resumed", {"stopped": 31})
    assert "Kills have resumed" in last.text()


def test_a_kill_without_a_receipt_is_unheard_until_one_comes():
    bench = Bench()
    found = bench.kill()
    bench.wait(31)
    assert "unheard" in bench.messages[-1].title
    bench.restart()
    bench.wait(60)
    assert [(r.signal_id, r.status) for r in bench.history if isinstance(r, Receipt)] == [(found.id, "unheard")]
    bench.apply(receipt(found), receipt(found, "ignored"), receipt(found, "unheard"))
    bench.wait(60)
    assert bench.messages[-1].outcomes == {"stopped": 1}


def test_the_wait_for_a_receipt_starts_again_after_a_restart():
    bench = Bench()
    bench.kill()
    bench.now += 100
    bench.restart()
    bench.wait(29)
    assert len(bench.messages) == 1
    bench.wait(2)
    assert bench.messages[-1].outcomes == {"unheard": 1}


def test_one_receipt_answers_all_kills_of_its_run_but_not_of_another_in_the_trace():
    bench = Bench()
    first = bench.kill(run_id="a")
    bench.kill(run_id="a", detector="budget")
    other = bench.kill(run_id="b", detector="stall")
    bench.apply(receipt(first))
    bench.wait(40)
    assert [record.signal_id for record in bench.history if isinstance(record, Receipt)] == [other.id]


@pytest.mark.parametrize("status", ["stopped", "ignored", "unheard"])
def test_a_second_detectors_kill_has_no_signal_and_shares_the_fate_of_the_first(status):
    bench = Bench()
    first = bench.kill()
    bench.apply(bench.found(action="kill", detector="budget"))
    if status != "unheard":
        bench.apply(receipt(first, status))
    bench.wait(40)
    assert [(m.detector, m.outcomes) for m in bench.messages[2:]] == [("loop", {status: 1}), ("budget", {status: 1})]


@pytest.mark.parametrize(("status", "alerts"), [("stopped", []), ("ignored", ["ignored"]), (None, ["unheard"])])
def test_an_operators_kill_alerts_only_if_it_goes_wrong(status, alerts):
    bench = Bench()
    found = bench.kill(detector="operator")
    assert bench.messages == bench.incidents == []
    if status:
        bench.apply(receipt(found, status))
    bench.wait(100)
    assert [outcome for message in bench.messages for outcome in message.outcomes] == alerts


@pytest.mark.parametrize("fate", ["finished", "withdrawn"])
def test_a_kill_that_came_to_nothing_is_never_unheard(fate):
    bench = Bench()
    bench.apply(receipt(bench.kill(1, detector="operator"), fate), receipt(bench.kill(2), fate))
    bench.wait(100)
    assert [(m.detector, m.outcomes) for m in bench.messages] == [("loop", {"signalled": 1}), ("loop", {fate: 1})]


def test_a_second_kill_of_a_spared_run_is_followed_afresh_and_a_repeat_of_the_first_changes_nothing():
    bench = Bench()
    first = bench.kill()
    bench.apply(receipt(first, "withdrawn"))
    second = bench.found(action="kill", id="second")
    bench.apply(second, signal(second))
    bench.wait(100)
    assert bench.messages[-1].outcomes == {"unheard": 1}
    bench.apply(first, signal(first), receipt(first, "withdrawn"))
    bench.wait(200)
    assert bench.messages[-1].outcomes == {"unheard": 1}


def test_a_kill_for_a_trace_that_was_never_seen_is_not_unheard():
    bench = Bench()
    bench.kill(detector="operator", agent="")
    bench.wait(100)
    assert bench.messages == bench.history == []


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data())
def test_order_repeats_and_restarts_never_change_the_totals(data):
    bench = Bench()
    records = []
    for run in range(3):
        kill = bench.found(run, "kill", cost_usd=0.5, tokens=10)
        records += [bench.found(run, cost_usd=0.25), replace(kill, withheld="fuse"), kill, signal(kill), receipt(kill)]
    repeats = data.draw(st.lists(st.sampled_from([*records, None]), max_size=25))
    for record in data.draw(st.permutations(records + repeats)):
        bench.apply(record) if record else bench.restart()
    bench.wait(700, step=20)
    bench.restart()
    bench.apply(*records)
    last = bench.messages[-1]
    assert (last.status, last.outcomes, last.cost_usd, last.tokens) == ("resolved", {"stopped": 3}, 1.5, 30)
    assert [incident.count for incident in bench.incidents] == [3]


def test_a_fleet_incident_lasts_until_its_all_clear():
    bench = Bench()
    outage = bench.outage()
    bench.apply(outage)
    bench.wait(7200, step=60)
    cleared = replace(outage, id="end", action="record", summary="It works again.", resolved=True, time=bench.now)
    bench.apply(cleared)
    bench.apply(outage, cleared)
    assert bench.timeline == [(0, "opened"), (7200, "resolved")]
    assert (bench.messages[-1].count, bench.messages[-1].notes) == (1, ["It works again. It lasted 2 hours."])


def test_a_flapping_fleet_finding_is_damped():
    bench = Bench()
    for episode in range(30):
        bench.apply(bench.outage(episode))
        bench.wait(60, step=10)
        bench.apply(bench.outage(episode, resolved=True))
        bench.wait(60, step=10)
    bench.wait(600, step=10)
    events = [event for _, event in bench.timeline if event != "updated"]
    assert events == ["opened", "resolved", "opened", "resolved"]
    assert len(bench.messages) <= 8
    assert bench.messages[-1].count == 29


def test_runs_that_come_just_too_rarely_to_keep_an_incident_open_are_damped_too():
    bench = Bench()
    for run in range(20):
        bench.apply(bench.found(run))
        bench.wait(660, step=60)
    assert [event for _, event in bench.timeline if event != "updated"] == ["opened", "resolved", "opened"]


def test_a_failing_tool_holds_back_the_run_alerts_that_it_causes():
    bench = Bench()
    bench.apply(bench.found(0, tool="search"), bench.outage())
    bench.restart()
    bench.apply(receipt(bench.kill(1, tool="search")))
    bench.apply(bench.found(2, detector="stall", tool="pay"), bench.found(3, agent="mail", tool="search"))
    bench.wait(60)
    bench.apply(bench.outage(resolved=True))
    bench.wait(60)
    assert [(m.detector, m.agent, m.status) for m in bench.messages] == [
        ("failures", "shop", "firing"),
        ("stall", "shop", "firing"),
        ("loop", "mail", "firing"),
        ("failures", "shop", "resolved"),
    ]
    assert "Alerts about 2 runs that this affected were held back." in bench.messages[-1].notes
    assert "held back" in bench.incidents[1].muted

    bench.apply(bench.found(4, tool="search"))
    assert (bench.messages[-1].detector, bench.messages[-1].count, bench.incidents[1].muted) == ("loop", 3, "")


def test_an_outage_hides_neither_the_fuse_nor_a_waiting_update_about_another_tool():
    bench = Bench()
    bench.apply(bench.outage(), bench.found(0, tool="pay"))
    bench.apply(bench.found(1, tool="pay"))
    bench.apply(bench.found(2, tool="search"))
    bench.wait(30)
    assert bench.timeline[-1] == (30, "updated")
    bench.kill(3, tool="search", withheld="fuse")
    bench.wait(60)
    assert bench.messages[-1].fuse == "withholding"


def test_a_backlog_gives_one_summary_and_loses_nothing():
    bench = Bench()
    for run in range(200):
        bench.kill(run, agent=f"agent-{run % 20}", time=bench.now - 7200 + run, withheld="stale")
        bench.wait(0.1, step=0.1)
        if run == 100:
            bench.restart()
    assert bench.messages == []
    bench.wait(1000, step=5)
    (summary,) = bench.messages
    assert (summary.event, summary.count, summary.title) == ("backlog", 200, "20 incidents found in a backlog")
    assert [incident.count for incident in bench.incidents] == [10] * 20


def test_a_few_late_incidents_are_sent_as_late_and_live_ones_do_not_wait():
    bench = Bench()
    bench.apply(bench.found(0, time=bench.now - 3000), bench.found(1, agent="mail"))
    assert [message.agent for message in bench.messages] == ["mail"]
    bench.wait(10)
    assert "it happened 50 minutes ago" in bench.messages[1].text()


def test_in_a_backlog_an_outage_that_still_holds_gets_its_own_alert():
    bench = Bench()
    old = bench.now - 3000
    for tool in "abcde":
        bench.apply(bench.outage(subject=tool, time=old), bench.outage(subject=tool, time=old + 9, resolved=True))
    bench.apply(bench.outage(time=old))
    bench.wait(100)
    assert [(message.event, message.subject) for message in bench.messages] == [("backlog", ""), ("opened", "search")]


def test_a_flood_of_subjects_shares_one_incident_and_harms_no_other_agent():
    bench = Bench()
    flood = [bench.found(run, subject=f"tool-{run}") for run in range(500)]
    bench.apply(*flood)
    bench.apply(*flood, bench.found(agent="mail"))
    assert len(bench.messages) == incidents.MOST_SUBJECTS + 2
    assert sum(message.count for message in bench.messages) == 501
    assert [(m.agent, m.subject) for m in bench.messages[-2:]] == [("shop", "(many subjects)"), ("mail", "")]


def test_a_flood_of_agents_shares_one_incident_and_harms_no_known_agent():
    bench = Bench()
    bench.alerts.heard(["shop"], bench.now - 100)
    bench.alerts.heard(["shop"], bench.now)
    bench.alerts.heard((f"bot-{run}" for run in range(30_000)), bench.now)
    bench.apply(*(bench.found(run, agent=f"bot-{run}") for run in range(3000)))
    bench.apply(bench.found(3000))
    assert len(bench.messages) == admission.BURST + 2
    assert sum(message.count for message in bench.messages) == 3001
    assert bench.messages[-1].agent == "shop"


def test_the_largest_incident_pays_when_memory_is_full(monkeypatch):
    monkeypatch.setattr(incidents, "MOST_CASES", 100)
    bench = Bench()
    small = bench.found(agent="mail")
    bench.apply(small, *(bench.found(run) for run in range(1000)))
    bench.apply(small)
    assert [incident.count for incident in bench.incidents] == [1, 1000]
    assert len(bench.disk) <= 102


def test_an_incident_ends_on_time_after_the_clock_is_set_back():
    bench = Bench()
    bench.apply(bench.found())
    bench.now -= 40 * 86400
    bench.wait(bench.settings.resolve_seconds + 10, step=5)
    assert [message.event for _, _, message in bench.sent] == ["opened", "resolved"]


def test_all_is_forgotten_in_the_end():
    bench = Bench()
    bench.silence(60, agent="other")
    bench.kill()
    bench.kill(1, detector="operator")
    bench.wait(2 * 86400, step=600)
    assert bench.disk == {}


def test_snapshots_move_forward_in_time_and_come_again_after_a_restart():
    bench = Bench()
    bench.apply(bench.found(0))
    bench.apply(bench.found(1))
    first, second = (record for record in bench.history if isinstance(record, Incident))
    assert first.time < second.time
    bench.restart()
    assert bench.history[2:] == [second]


def test_state_saved_by_the_first_release_carries_on():
    items = json.loads((Path(__file__).parent / "data" / "state-v1.json").read_text())
    bench = Bench(expected_agents={"mail": 60})
    bench.now += 70
    bench.disk = {key: json.dumps(item).encode() for key, item in items.items()}
    bench.restart()
    bench.alerts.heard(["mail"], bench.now)
    bench.kill(0)
    bench.apply(bench.found(3, agent="quiet"), bench.found(4, detector="held", tool="search"))
    bench.wait(31)
    assert [(m.detector, m.event, m.outcomes) for m in bench.messages] == [
        ("stall", "opened", {"reported": 1}),
        ("silent_agent", "resolved", {"reported": 1}),
        ("loop", "updated", {"unheard": 1}),
        ("operator", "opened", {"unheard": 1}),
    ]


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [("incident/a", b"[2,{}]", "newer"), ("novelty/a", b"[1,{}]", "newer"), ("incident/a", b"[1,{", "damaged")],
)
def test_state_that_cannot_be_read_is_refused(key, value, words):
    with pytest.raises(UserError, match=words):
        Bench().alerts.restore(key, value)


def test_an_expected_agent_that_goes_silent_alerts_until_it_is_back():
    bench = Bench(expected_agents={"shop": 300, "mail": 300})
    for _ in range(10):
        bench.alerts.heard(["mail", "other"], bench.now)
        bench.wait(60, step=10)
    assert [(m.detector, m.agent, m.status) for m in bench.messages] == [("silent_agent", "shop", "firing")]
    bench.restart()
    bench.alerts.heard(["shop"], bench.now)
    bench.wait(1)
    assert [message.status for message in bench.messages] == ["firing", "resolved"]


def test_our_own_downtime_is_not_an_agents_silence():
    bench = Bench(expected_agents={"shop": 300})
    bench.now += 3600
    bench.restart()
    bench.wait(60, step=10)
    assert bench.messages == []
    bench.wait(70, step=10)
    assert "62 minutes" in bench.messages[0].summary
