"""Timelines in which the facts change after an alert, which must then keep up with them and stay quiet otherwise."""

import pytest
from msgspec.structs import replace

from spanwatch.control.records import Recurrence
from tests.alerts.bench import Bench, receipt, signal


def titles(bench):
    return [message.title for message in bench.messages]


def long_incident(bench, **fields):
    """After this, a mere count waits for hours."""
    for run in range(100, 190):
        bench.kill(run, **fields)
        bench.wait(120, step=30)


@pytest.mark.parametrize("withheld", ["", "paused", "shadow", "spared"])
def test_an_incident_fires_for_as_long_as_its_run_goes_on_and_says_no_more_for_that(withheld):
    bench = Bench()
    bench.order("pause")
    found = bench.kill(withheld=withheld, cost_usd=1.0)
    bench.wait(60)
    said = len(bench.messages)
    bench.go_on(found, 3600, cost_usd=9.0, summary="It has repeated itself 900 times.")
    bench.restart()
    (incident,) = bench.incidents
    assert (incident.status, incident.count, incident.cost_usd) == ("firing", 1, 9.0)
    assert (incident.summary, len(bench.messages)) == ("It has repeated itself 900 times.", said)
    bench.wait(600, step=10)
    assert [(message.event, message.cost_usd) for message in bench.messages[said:]] == [("resolved", 9.0)]


@pytest.mark.parametrize("rest", [700, 10_000])
def test_a_run_that_takes_up_its_loop_again_after_the_resolution_fires_again(rest):
    bench = Bench()
    found = bench.kill()
    bench.apply(receipt(found, "ignored"))
    bench.wait(rest, step=10)
    assert bench.messages[-1].status == "resolved"
    bench.go_on(found, 30, summary="")
    assert titles(bench)[-1] == "loop in shop, kill ignored"
    assert bench.messages[-1].summary == "The run has gone on making calls since its kill."


def test_a_run_that_outlasts_the_outage_that_explained_it_is_reported():
    bench = Bench()
    bench.apply(bench.outage(), found := bench.found(tool="search"))
    bench.go_on(found, 60)
    bench.apply(bench.outage(resolved=True))
    assert [message.detector for message in bench.messages] == ["failures", "failures"]
    bench.go_on(found, 30)
    assert titles(bench)[2:] == ["loop in shop, not stopped yet"]


def test_an_incident_shows_what_became_of_its_kills():
    bench = Bench()
    bench.apply(receipt(bench.kill(0), "ignored"), receipt(bench.kill(1)), bench.outage())
    loop, outage = bench.incidents
    assert (loop.headline, loop.outcomes) == ("kill ignored: 1", {"ignored": 1, "stopped": 1})
    assert loop.account == "2 runs: 1 ignored the kill; 1 killed and stopped."
    assert (outage.headline, outage.account) == ("", "")


@pytest.mark.parametrize(("capped", "words"), [(False, "Not stopped yet"), (True, "The run was not stopped for this")])
def test_only_a_run_that_may_still_be_killed_is_not_stopped_yet(capped, words):
    bench = Bench()
    bench.apply(bench.found(capped=capped))
    bench.wait(600, step=10)
    first, last = bench.messages
    assert first.notes[0].startswith(words)
    assert last.notes[-1] == "The run was not stopped for this."


def end_run(bench, found):
    bench.apply(Recurrence(id=found.id, finding=found, time=bench.now, ended=True))


@pytest.mark.parametrize(
    ("ended", "ending", "account"),
    [
        (0, ", not stopped yet", "2 runs: 2 not stopped yet."),
        (1, ", not stopped yet: 1", "2 runs: 1 not stopped for this; 1 not stopped yet."),
        (2, "", "2 runs: 2 not stopped for this."),
    ],
)
def test_no_kill_may_follow_for_a_run_that_has_ended(ended, ending, account):
    bench = Bench()
    findings = [bench.found(run) for run in range(2)]
    for found in findings:
        bench.apply(found)
    for found in findings[:ended] * 2:  # records may come twice
        end_run(bench, found)
    bench.restart()
    bench.wait(60)
    assert titles(bench)[1:] == [f"Update: loop in shop, 2 runs{ending}"]
    assert bench.messages[-1].notes == [account] == [bench.incidents[0].account]


def test_a_kill_may_follow_a_hint_only_while_the_run_goes_on():
    bench = Bench()
    bench.apply(found := bench.found(0, "steer"), receipt(found, "steered"))
    end_run(bench, found)
    assert bench.incidents[0].account == "The run was not stopped for this; its agent took a hint."
    bench.go_on(found, 30)  # a run that was closed for its silence may wake
    assert bench.incidents[0].account.endswith("a kill may follow if this goes on.")
    assert len(bench.messages) == 1


@pytest.mark.parametrize(("fate", "ending"), [("stopped", "stopped"), ("ignored", "kill ignored")])
def test_the_first_alert_is_corrected_once_and_as_soon_as_the_kills_fate_is_known(fate, ending):
    bench = Bench()
    bench.apply(bench.found())
    bench.apply(bench.found(0, "steer"))
    bench.wait(1)
    found = bench.kill()
    bench.wait(1)
    bench.apply(receipt(found, fate))
    bench.wait(500, step=10)
    assert bench.timeline == [(0, "opened"), (2, "updated")]
    assert titles(bench) == ["loop in shop, not stopped yet", f"Update: loop in shop, {ending}"]


@pytest.mark.parametrize(("later", "fate", "updates"), [(10, "stopped", 1), (40, "stopped", 2), (10, "ignored", 2)])
def test_an_early_correction_costs_no_message_for_the_counts_that_it_would_have_carried(later, fate, updates):
    bench = Bench()
    bench.apply(bench.found())
    bench.apply(receipt(bench.kill()))
    bench.wait(later)
    bench.apply(receipt(bench.kill(1), fate))
    bench.wait(700, step=10)
    assert [event for _, event in bench.timeline] == ["opened", *["updated"] * updates, "resolved"]
    assert bench.messages[-1].count == 2


def test_a_resume_is_told_soon_in_one_message_with_the_kill_that_follows_it():
    bench = Bench()
    bench.order("pause")
    long_incident(bench, withheld="paused")
    held = bench.kill(withheld="paused")
    bench.wait(5)
    assert titles(bench)[-1].endswith("kills paused")
    said = len(bench.messages)
    bench.order("resume")
    bench.wait(2)
    released = replace(held, withheld="")
    bench.apply(released, signal(released))
    bench.apply(receipt(released))
    bench.wait(5)
    assert titles(bench)[said:] == ["Update: loop in shop, 91 runs, stopped: 1"]
    assert bench.messages[-1].notes == [
        "91 runs: 1 killed and stopped; 90 not stopped during a pause.",
        "Kills have resumed: the pause is over.",
    ]
    bench.wait(500, step=10)
    assert len(bench.messages) == said + 1


def test_kills_have_resumed_only_when_the_last_pause_over_the_agent_has_ended():
    bench = Bench()
    bench.order("pause")
    bench.order("pause", 100, agent="shop")
    bench.order("pause", agent="mail")
    bench.kill(withheld="paused")
    bench.order("resume")
    bench.wait(99)
    assert (titles(bench), bench.incidents[0].headline) == (["loop in shop, kills paused"], "kills paused")
    bench.restart()
    bench.wait(10)
    assert titles(bench)[1:] == ["Update: loop in shop, kills have resumed"]
    assert bench.incidents[0].headline == "not stopped during a pause"


def test_the_first_kill_after_a_spare_does_not_wait_like_a_count():
    bench = Bench()
    long_incident(bench, withheld="spared")
    bench.apply(receipt(bench.kill()))
    bench.wait(300, step=10)
    assert bench.messages[-1].outcomes.keys() - {"spared"}


@pytest.mark.parametrize("match", [{"agent": "shop"}, {"dimension.tenant": "acme"}])
def test_what_a_silence_held_goes_out_when_it_ends(match):
    bench = Bench()
    long_incident(bench, withheld="shadow")
    silence, said = bench.silence(86400, **match), len(bench.messages)
    bench.kill(withheld="shadow", dimensions={"tenant": "acme"})
    bench.wait(60)
    bench.restart()
    assert len(bench.messages) == said
    bench.end(silence)
    bench.wait(1)
    assert [message.count for message in bench.messages[said:]] == [91]


def test_a_kill_that_was_ignored_during_a_silence_is_told_at_its_end():
    bench = Bench()
    bench.apply(bench.found(1))
    bench.silence(100, agent="shop")
    found = bench.kill()
    bench.apply(receipt(found, "ignored"))
    bench.wait(200)
    assert bench.timeline == [(0, "opened"), (100, "updated")]


def test_a_silence_shows_on_an_incident_that_was_announced_before_it_and_its_end_is_no_news():
    bench = Bench()
    bench.apply(bench.found(), bench.found(agent="mail"))
    silence = bench.silence(100, agent="shop")
    assert [incident.silenced_until for incident in bench.incidents] == [silence.until, 0]
    assert [bench.alerts.silences_over(incident) for incident in bench.incidents] == [[silence], []]
    bench.wait(100)
    assert ([incident.silenced_until for incident in bench.incidents], len(bench.messages)) == ([0, 0], 2)


def test_each_tenants_warning_has_an_incident_of_its_own():
    bench = Bench()
    acme, zed = (
        bench.outage(id=name, tool="", fleet=name, dimensions={"tenant": name}, summary=name)
        for name in ("acme", "zed")
    )
    bench.apply(acme, zed)
    bench.apply(replace(acme, resolved=True))
    bench.wait(3600, step=60)
    assert [(incident.summary, incident.status) for incident in bench.incidents] == [
        ("acme", "resolved"),
        ("zed", "firing"),
    ]


def test_an_incident_that_fleets_share_lasts_until_the_last_all_clear():
    bench = Bench()
    first, second = (bench.outage(id=name, fleet=name) for name in "ab")
    bench.apply(first, second)
    bench.apply(replace(first, resolved=True))
    bench.wait(3600, step=60)
    assert [incident.status for incident in bench.incidents] == ["firing"]
    bench.apply(replace(second, resolved=True))
    assert [incident.status for incident in bench.incidents] == ["resolved"]


def test_an_episode_that_was_saved_without_its_fleet_still_ends():
    bench = Bench()
    bench.apply(bench.outage())
    bench.apply(bench.outage(resolved=True, fleet="acme", dimensions={"tenant": "acme"}))
    assert [incident.status for incident in bench.incidents] == ["resolved"]


def test_a_setback_counts_the_messages_that_are_queued_behind_a_failed_one():
    bench = Bench()
    bench.alerts.apply([bench.found(agent=agent) for agent in "abc"], bench.now)
    first, *_ = bench.alerts.outbox.waiting["hook"].values()
    bench.alerts.outbox.postpone(first, "HTTP 429", 600, bench.now)
    assert [(each.undelivered, each.queued) for each in bench.alerts.setbacks()] == [(3, 2)]
