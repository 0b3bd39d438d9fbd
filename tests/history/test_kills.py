"""Whose verdict and whose saving belongs to which kill."""

import pytest
from msgspec.structs import replace

from spanwatch.control.records import FindingRecord, Receipt, Verdict
from spanwatch.history.views import audit, health, kills
from spanwatch.history.views.detail import run_detail
from spanwatch.history.views.query import Page, StepQuery, Window
from tests.history.making import DAY, NOW, found, run, signal, trace

SAVED = 40 * 0.25  # by a run that is stopped after 10 of 50 calls


def stopped(kill):
    return Receipt(signal_id=kill.id, trace_id=kill.trace_id, status="stopped", time=kill.time)


def wrong(kill, time):
    return Verdict(finding_id=kill.id, trace_id=kill.trace_id, right=False, author="ann", time=time)


def saved(history):
    with history.read() as db:
        return kills.savings(db, 0, 50).usd


@pytest.fixture
def twins():
    return [replace(run(1, turns=10, killed=True), run_id=run_id) for run_id in "ab"]


def test_each_run_of_a_trace_saves_money_by_its_own_kill(new_history, twins):
    history = new_history()
    first, second = (replace(signal(each), id=each.run_id, run_id=each.run_id) for each in twins)
    history.write([], twins, [first, second, stopped(first)])
    assert saved(history) == SAVED
    history.write([], [], [stopped(second)])
    assert saved(history) == 2 * SAVED
    history.write([], [], [wrong(first, NOW + 1)])
    assert saved(history) == SAVED


def test_a_kill_of_a_whole_trace_counts_for_all_of_its_runs(new_history, twins):
    history = new_history()
    kill = replace(signal(twins[0]), run_id="")
    history.write([], twins, [kill, stopped(kill)])
    assert saved(history) == 2 * SAVED


def test_a_kill_that_goes_out_does_not_inherit_the_verdict_on_it_while_it_was_withheld(new_history):
    history, looping = new_history(), run(1, turns=10, killed=True)
    withheld = replace(found(looping, withheld="paused"), time=NOW)
    kill = replace(signal(looping), id=withheld.id, time=NOW + 2)

    def state():
        with history.read() as db:
            (line,) = kills.recent_kills(db, Page()).kills
            waiting = kills.recent_kills(db, Page(), unreviewed=True).kills
            on_page = run_detail(db, trace(1), StepQuery(), lambda step: None).verdicts.get(kill.id)
            return line.right, on_page, len(waiting), kills.count_unreviewed(db), saved(history)

    history.write([], [looping], [withheld, wrong(withheld, NOW + 1)])
    assert state() == (False, False, 0, 0, 0)
    history.write([], [], [replace(withheld, withheld="", time=kill.time), kill, stopped(kill)])
    assert state() == (None, None, 1, 1, SAVED)
    history.write([], [], [wrong(kill, NOW + 3)])
    assert state() == (False, False, 0, 0, 0)


def test_only_runs_that_took_their_hint_count_as_steered_and_as_recovered(new_history):
    history = new_history()
    recovered, neighbour = (replace(run(1), run_id=run_id) for run_id in "ab")
    unread, killed, spared = run(2), run(3, killed=True), replace(run(4), actions={"loop": "kill"})
    failed, still_open = replace(run(5), failed=True), replace(run(6), status="open")
    steered = [recovered, killed, spared, failed, still_open]
    hints = [replace(signal(each), action="steer", run_id=each.run_id) for each in (*steered, unread)]
    receipts = [replace(stopped(hint), status="steered") for hint in hints[:-1]]
    history.write([], [*steered, neighbour, unread], [*hints, *receipts])
    with history.read() as db:
        [agent] = health.agents(db, Window(since="all"), {})
        assert (agent.steered_runs, agent.recovered_runs) == (4, 1)
        assert sorted(entry.outcome for entry in audit.audit(db, Page()).entries) == ["", *["taken"] * 5]


def test_a_verdict_that_outlasts_its_finding_still_names_its_detector(new_history):
    history, alert = new_history(), found(run(1), action="notify")
    history.write([], [run(1)], [alert, alert.verdict(False, "ann", NOW)])
    history.prune(NOW + 40 * DAY)
    with history.read() as db:
        assert kills.of_type(FindingRecord, kills.with_ids(db, [alert.id])) == []
        [verdict] = kills.verdicts(db).verdicts
    assert (verdict.right, verdict.detector, verdict.action, verdict.agent) == (False, "loop", "notify", "shop")
