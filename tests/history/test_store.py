import random
import sqlite3
import stat
from collections import Counter
from contextlib import closing
from itertools import combinations
from math import ceil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.control.records import Command, Incident, Receipt, Verdict
from spanwatch.detectors.run import Call
from spanwatch.history import History
from spanwatch.history.settings import HistorySettings
from spanwatch.history.store import histogram
from spanwatch.history.views import audit, health, kills
from spanwatch.history.views.listing import find_runs
from spanwatch.history.views.overview import overview
from spanwatch.history.views.query import Page, RunQuery, Window
from tests.history.making import DAY, NOW, detail, everything, found, listed, run, signal, steps_of, table, trace


def test_the_files_are_private_and_positions_survive(tmp_path):
    path = tmp_path / "a folder?#" / "history.db"
    with closing(History(path, HistorySettings())) as history:
        history.write([], [run(1)], [], {"steps/0": 7})
        assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {0o600}
    with closing(History(path, HistorySettings())) as history:
        assert history.positions() == {"steps/0": 7}
        assert listed(history) == [trace(1)]


def test_a_newer_file_or_a_foreign_one_is_refused_untouched(tmp_path):
    newer, foreign = tmp_path / "newer.db", tmp_path / "foreign.db"
    with closing(sqlite3.connect(newer)) as db:
        db.execute("PRAGMA user_version = 99")
    foreign.write_bytes(b"not a database" * 100)
    for path, reason in ((newer, "newer spanwatch"), (foreign, "not a database")):
        before = path.read_bytes()
        with pytest.raises((UserError, sqlite3.DatabaseError), match=reason):
            History(path, HistorySettings())
        assert path.read_bytes() == before


def test_a_write_that_fails_leaves_nothing(new_history):
    history = new_history()
    with pytest.raises(sqlite3.Error):
        history.write(steps_of(run(1)), [run(1)], [], {"steps/0": object()})
    assert (listed(history), table(history, "agent"), history.positions()) == ([], {}, {})


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 2**32))
def test_repeats_revisions_and_order_change_no_report(new_history, seed):
    rng = random.Random(seed)
    finals, drafts = [], []
    for number in range(6):
        last = rng.randint(1, 4)
        for turns in range(1, last + 1):
            summary = run(
                *(number, NOW - rng.randrange(3 * DAY), rng.randint(1, 64) / 64, turns, rng.choice([1, 8, 64])),
                agent=rng.choice("ab"),
                status=rng.choice(["open", "idle", "finished"]),
                failed=rng.random() < 0.3,
                dimensions={"user": rng.choice("xyz")} if rng.random() < 0.7 else {},
            )
            (finals if turns == last else drafts).append(summary)
    clean, messy = new_history(), new_history()
    clean.write([], finals)
    stream = (drafts + finals) * 2
    rng.shuffle(stream)
    while stream:
        size = rng.randint(1, 5)
        messy.write([], stream[:size])
        del stream[:size]
        if rng.random() < 0.2:
            messy.prune(NOW)  # folds hours into days under the revisions' feet
    assert everything(messy) == everything(clean)
    for query in ({"where": ["user=x"]}, {"agent": "a", "only": ["failed"]}, {"only": ["open"]}):
        assert listed(messy, **query) == listed(clean, **query)


def test_a_kill_with_no_new_span_is_still_news(new_history):
    history = new_history()
    for killed in (False, True, False):
        history.write([], [run(1, status="open", killed=killed)])
    assert listed(history, only=["killed"]) == [trace(1)]


def test_a_run_that_starts_afresh_under_its_old_id_counts_again(new_history):
    history = new_history()
    history.write([], [run(1, turns=3, status="idle", first_arrival=1.0), run(1, first_arrival=2.0)])
    assert table(history, "agent") == {"shop": 1.0}


def test_steps_show_once_whenever_they_come(new_history):
    history, summary = new_history(), run(1, turns=2)
    steps = steps_of(summary)
    history.write(steps[2:] * 2)
    history.write([], [summary])
    history.write(steps)
    assert [(row.name, row.cost_usd) for row in detail(history, 1).steps] == [("m", 0.25), ("search", None)] * 2


def test_a_call_that_only_a_prompt_told_of_shows_before_the_model_call_that_read_it(new_history):
    history, summary = new_history(), run(1)
    steps = steps_of(summary)[:1]
    summary.calls[1:] = [Call("tool", "search", steps[0].start, steps[0].start, empty=1, inferred=True)]
    history.write(steps, [summary])
    assert [(row.name, row.flags) for row in detail(history, 1).steps] == [("search", ["empty", "inferred"]), ("m", [])]


def test_counts_too_big_for_sqlite_do_not_stop_the_history(new_history):
    history, summary = new_history(), run(1)
    summary.totals.input_tokens = 2**63 + 5
    history.write([], [summary, run(2)])
    assert table(history, "agent") == {"shop": 0.5}


def test_runs_are_found_by_time_and_paged_without_gaps(new_history):
    history = new_history()
    history.write([], [run(number, NOW - 3600 * (number * 7 % 20)) for number in range(20)])
    assert len(listed(history, since="2027-01-15T03:00", until="2027-01-15T07:00Z")) == 4
    seen, before = [], None
    with history.read() as db:
        while (page := find_runs(db, RunQuery(order="stored", limit=5, before=before))).next:
            seen, before = seen + page.runs, page.next
    assert [line.trace_id for line in seen + page.runs] == [trace(number) for number in reversed(range(20))]


@pytest.mark.parametrize(
    ("receipts", "status", "ignored_first"),
    [
        ([], "sent", False),
        (["unheard"], "unheard", False),
        (["ignored", "unheard"], "ignored", False),
        (["stopped", "unheard"], "stopped", False),
        (["ignored", "stopped"], "stopped", True),
        (["stopped", "ignored"], "stopped", True),
    ],
)
def test_the_strongest_receipt_holds(new_history, receipts, status, ignored_first):
    history, summary = new_history(), run(1, killed=True)
    for each in receipts:
        history.write([], [], [Receipt(signal_id=signal(summary).id, trace_id=trace(1), status=each, time=NOW + 1)])
    history.write([], [summary], [found(summary), signal(summary)])
    [kill] = detail(history, 1).kills
    assert (kill.status, kill.ignored_first) == (status, ignored_first)


def test_the_count_of_kills_leaves_out_those_that_expired_or_were_withdrawn(new_history):
    history, fates = new_history(), ("stopped", "ignored", "unheard", "withdrawn", "finished")
    told = [some for size in range(3) for some in combinations(fates, size)] * 2
    for number, statuses in enumerate(told, 1):
        summary, sent = run(number), clock.now() - (10 if number <= len(told) / 2 else 4000)
        kill = signal(summary, time=sent, expires=sent + 3600)
        receipts = [Receipt(signal_id=kill.id, trace_id=kill.trace_id, status=each, time=sent) for each in statuses]
        verdicts = [found(summary).verdict(right, "ann", sent + at) for at, right in ((1, True), (2, None))]
        history.write([], [summary], [kill, *receipts, *verdicts])
    with history.read() as db:
        statuses = Counter(kill.status for kill in kills.recent_kills(db, Page(limit=100)).kills)
        assert (statuses["withdrawn"], statuses["expired"]) == (8, 5)
        assert kills.count_kills(db, 0) == len(told) - 13


def test_review_verdicts_and_savings(new_history):
    history = new_history()
    stopped, unheard, shadowed = run(1, turns=10, killed=True), run(2, killed=True), run(3)
    receipt = Receipt(signal_id=signal(stopped).id, trace_id=trace(1), status="stopped", time=NOW)
    records = [found(stopped), signal(stopped), receipt, signal(unheard), found(shadowed, withheld="shadow")]
    history.write([], [stopped, unheard, shadowed], records * 2)

    def state():
        with history.read() as db:
            view = overview(db, Window(since="all"), 50, NOW)
            waiting = kills.recent_kills(db, Page(), unreviewed=True).kills
            return view.saved.usd, view.kills, view.to_review, {kill.status for kill in waiting}

    assert state() == (40 * 0.25, 2, 3, {"stopped", "sent", "withheld"})
    for right, time in ((False, NOW + 2), (True, NOW + 1)):
        verdict = Verdict(finding_id=receipt.signal_id, trace_id=trace(1), right=right, author="ann", time=time)
        history.write([], [], [verdict])
    assert state() == (0, 2, 2, {"sent", "withheld"})
    with history.read() as db:
        assert [(each.right, each.detector) for each in kills.verdicts(db).verdicts] == [(False, "loop")]


def test_the_audit_log_cannot_be_rewritten_and_pages_lose_nothing(new_history):
    history = new_history()
    signals = [signal(run(number, NOW - number // 3)) for number in range(20)]
    order = Command(id="c", verb="pause", author="ann", reason="deploy", time=NOW + 1, until=NOW + 60)
    history.write([], [], [*signals, order, found(run(30), withheld="paused"), found(run(31), action="notify")])
    history.write([], [], [signal(run(1), reason="Something else.")])
    entries, before = [], None
    with history.read() as db:
        while (page := audit.audit(db, Page(limit=4, before=before))).next:
            entries, before = entries + page.entries, page.next
    entries += page.entries
    assert sorted(entry.event for entry in entries) == [*["kill"] * 20, "order to pause", "withheld kill"]
    assert {entry.reason for entry in entries} == {"It loops.", "deploy"}


def test_the_newest_snapshot_of_an_incident_holds(new_history):
    history = new_history()
    fields = {"id": "i", "agent": "a", "detector": "loop", "subject": "", "action": "kill", "severity": "critical"}
    for status, time in (("firing", 1), ("resolved", 3), ("firing", 2)):
        history.write([], [], [Incident(**fields, status=status, summary="", count=time, opened=1, time=time)])
    with history.read() as db:
        view = audit.incidents(db, Page())
    assert (view.firing, [incident.count for incident in view.resolved]) == ([], [3])


@given(st.lists(st.one_of(st.just(0.0), st.floats(1e-6, 9e5)), min_size=1), st.lists(st.floats(-1, 1e12)))
def test_percentiles_are_within_4_percent_after_adding_and_taking_away(values, others):
    packed = histogram.pack(-histogram.of(others))
    for part in (values[::2], others, values[1::2]):
        packed = histogram.merge(packed, histogram.pack(histogram.of(part)))
    exact = [sorted(values)[ceil(share * len(values) - 1e-9) - 1] for share in (0.5, 0.95, 0.99)]
    assert histogram.percentiles(histogram.unpack(packed), 0.5, 0.95, 0.99) == pytest.approx(exact, rel=0.04)


def test_health_stands_beside_the_week_before_and_the_baseline(new_history):
    history = new_history()
    usual = [run(number, NOW - 3 * DAY, seconds=10) for number in range(10)]
    history.write([], [*usual, run(10, seconds=40, actions={"loop": "notify"}), run(11, seconds=40, failed=True)])
    with history.read() as db:
        window = Window(since="2027-01-15")
        [agent] = health.agents(db, window, {("cost_baseline", "shop", "refund"): {"usd": 0.5, "tokens": 900}})
        tool, _ = health.calls(db, window)
    assert (agent.runs, agent.loop_rate, agent.success_rate, agent.baselines[0].usd) == (2, 0.5, 0.5, 0.5)
    assert (agent.seconds.p95, agent.seconds.usual_p95) == pytest.approx((40, 10), rel=0.04)
    assert (tool.name, tool.calls, tool.seconds.p50) == ("search", 2, pytest.approx(20, rel=0.04))


def test_refusals_do_not_wait_for_a_review(new_history):
    history, killed, refused = new_history(), run(1, killed=True), run(2, killed=True)
    history.write((), [killed, refused], [signal(killed), signal(refused, expires=NOW)])
    with history.read() as db:
        assert [kill.trace_id for kill in kills.recent_kills(db, Page(), unreviewed=True).kills] == [trace(1)]
        assert len(audit.audit(db, Page()).entries) == 2
    assert len(detail(history, 2).kills) == 1
