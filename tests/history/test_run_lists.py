"""Searching, sorting, counting and paging the list of runs."""

import random
import sqlite3
from contextlib import closing

import pytest
from pydantic import ValidationError

from spanwatch.common.errors import UserError
from spanwatch.detectors.run import Summary
from spanwatch.history import History
from spanwatch.history.settings import HistorySettings
from spanwatch.history.store.rollups import VERSION_SUMS
from spanwatch.history.views import costs, listing
from spanwatch.history.views.changes import iso
from spanwatch.history.views.listing import RunList, SessionTotal, find_runs, session_total
from spanwatch.history.views.query import ChangeQuery, CostQuery, RunQuery
from tests.history.making import DAY, NOW, erasure, listed, run, signal, trace

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
SESSION = "9b2f6c1e-77aa-4c01-b0de-5e5e5e5e5e5e"
SORTED_BY = {
    ("newest", "oldest"): lambda each: each.start,
    ("most_expensive", "cheapest"): lambda each: each.totals.cost_usd or 0,
    ("longest", "shortest"): lambda each: each.end - each.start,
    ("most_steps", "fewest_steps"): lambda each: each.totals.steps,
}
FILTERS = [
    ({}, lambda each: True),
    ({"agent": "shop", "where": ["tenant=a"]}, lambda each: each.agent == "shop" and tenant(each) == "a"),
    ({"only": ["open"], "q": "b"}, lambda each: each.status == "open" and "b" in each.dimensions.values()),
    ({"only": ["closed"], "without": "tenant"}, lambda each: each.status != "open" and not tenant(each)),
    ({"tool": "search", "q": "a"}, lambda each: each.calls and "a" in each.dimensions.values()),
    ({"model": "search"}, lambda each: False),
    ({"began_since": iso(NOW - 1200), "began_until": iso(NOW - 300)}, lambda each: -1200 <= each.start - NOW < -300),
]


def tenant(summary: Summary) -> str | None:
    return summary.dimensions.get("tenant")


def page(history: History, **query: object) -> RunList:
    with history.read() as db:
        return find_runs(db, RunQuery.model_validate(query))


def any_run(rng: random.Random, number: int) -> Summary:
    dimensions = {name: rng.choice("ab") for name in ("tenant", "user") if rng.random() < 0.7}
    state = {"status": "open", "calls": []} if rng.random() < 0.3 else {}
    numbers = NOW - 60 * rng.randrange(30), rng.randrange(4) / 4, rng.randint(1, 3), 60 * rng.randrange(1, 5)
    return run(number, *numbers, dimensions=dimensions, agent=rng.choice(["shop", "help"]), **state)


@pytest.mark.parametrize("seed", range(3))
def test_every_order_and_filter_pages_both_ways_as_a_plain_sort_would(new_history, monkeypatch, seed):
    rng, history = random.Random(seed), new_history()
    monkeypatch.setattr(listing, "BLOCK", 3 + seed)
    made = [any_run(rng, number) for number in range(90)]
    history.write([], made)
    for (falling, rising), key in SORTED_BY.items():
        for given, matches in FILTERS:
            ids = [each.trace_id for each in sorted(filter(matches, made), key=key)]
            for order, expected in ((rising, ids), (falling, ids[::-1])):
                for start, link, parameter in (({}, "next", "before"), ({"last": True}, "previous", "after")):
                    query, seen = given | {"order": order, "limit": 7}, 0
                    found = page(history, **query, **start)
                    while True:
                        shown = [line.trace_id for line in found.runs]
                        assert (shown, found.total) == (expected[found.offset :][: len(shown)], len(expected))
                        seen += len(shown)
                        if (cursor := getattr(found, link)) is None:
                            break
                        found = page(history, **query, **{parameter: cursor})
                    assert seen == len(expected)


@pytest.fixture
def searched(new_history) -> History:
    history = new_history()
    dimensions = {"user": "alice", "tenant": "北京 分公司", "session": SESSION, "mail": "Al@Example.com", "key": "a=b"}
    history.write(
        [],
        [
            run(1, trace_id=TRACE, dimensions=dimensions, agent="Refunds"),
            run(2, dimensions={"user": "alice2", "tenant": "4b"}),
            run(3, dimensions={"region": "Oslo"}, status="open"),
        ],
    )
    return history


@pytest.mark.parametrize(
    "text",
    [
        *(TRACE, f"  {TRACE.upper()}\n", "4bf92f", "4BF9", "4", "4bf92f35…", f"0x{TRACE}", "trace_id=4bf92f35"),
        *(f"00-{TRACE}-00f067aa0ba902b7-01", f"traceparent: 00-{TRACE}-00f067aa0ba902b7-01", f'"traceId": "{TRACE}",'),
        *(f"https://watch.example/runs/{TRACE}?run=1", "4bf92f35-77b3-4da6-a3ce-929d0e0e4736", "４ｂｆ９２"),  # noqa: RUF001
        *("alice", " Alice ", "'alice'", "alice\u200b", "user=alice", "User = alice", "user: alice", 'user.id="alice"'),
        *("北京 分公司", "北京\u3000分公司\u3000", "tenant：北京 分公司", "“北京 分公司”"),  # noqa: RUF001
        *(SESSION, SESSION.upper(), f"session_id={SESSION}", "Al@Example.com", "a=b", "key=a=b"),
        *("refunds", "agent=Refunds"),
    ],
)
def test_search_takes_what_people_paste(searched, text):
    assert listed(searched, q=text) == [TRACE]


def test_search_finds_only_what_was_asked_for(searched):
    for text in ("ali", "tenant=alice", "bf92f", "' OR 1 --", "%", "=", "4bf92f3577b34da6a3ce929d0e0e4737"):
        assert listed(searched, q=text) == []
    assert listed(searched, q="4b") == [trace(2)]  # too short to bury a tenant under trace ids
    assert listed(searched, q="oslo") == [trace(3)]  # no closed run has this dimension
    assert listed(searched, q=trace(2)[16:]) == [trace(2)]
    assert listed(searched, q="alice", agent="shop") == []
    assert len(listed(searched, q="  ")) == 3


def test_search_combines_terms_and_finds_a_runs_name_its_id_and_its_signals(new_history):
    history, run_id, signal_id = new_history(), "00f067aa0ba902b7", "5e" * 16
    people = [("ann", "acme"), ("ann", "北京 分公司"), ("bob", "acme")]
    runs = [run(at, dimensions={"user": user, "tenant": tenant}) for at, (user, tenant) in enumerate(people)]
    runs += [run(3, run_id=run_id, name="Plan a trip"), run(3, run_id="1" * 16)]
    history.write([], runs, [signal(runs[3], id=signal_id, run_id=run_id)])
    expected = {
        0: ["ann acme", "user=ann tenant=acme", "user: ann, tenant: acme", "ACME refund ann"],
        1: ["user=ann tenant=北京 分公司", "北京 分公司\uff0cann"],
        3: ["plan a trip", "name=Plan a trip", run_id, f'"run_id": "{run_id}"', signal_id, f"signal_id={signal_id}"],
    }
    for number, texts in expected.items():
        for text in texts:
            found = [(one.trace_id, one.run_id) for one in page(history, q=text).runs]
            assert found == [(trace(number), runs[number].run_id)], text
    assert [page(history, q=text).total for text in ("ann bob", "ann nobody", "refund", ",")] == [0, 0, 4, 0]


def test_a_session_has_the_total_of_all_its_runs(new_history):
    history = new_history()
    runs = [run(at, dimensions={"session": "s"}, actions={"loop": "notify"} if at < 3 else {}) for at in range(250)]
    history.write([], [*runs, run(250)])
    with history.read() as db:
        assert session_total(db, "s") == SessionTotal(62.5, 500, 250, 250, flagged=3, left_out_calls=0)


def test_what_is_not_yet_counted_follows_the_agent_filter(new_history):
    history = new_history()
    history.write([], [run(1, status="open"), run(2, cost=2, status="open", agent="mail")])
    with history.read() as db:
        tables = [costs.breakdown(db, CostQuery(agent=agent)) for agent in (None, "shop", "nobody")]
    assert [(table.open_runs, table.open_cost_usd) for table in tables] == [(2, 2.25), (1, 0.25), (0, 0)]


def test_text_that_is_a_value_and_the_start_of_an_id_finds_both(new_history):
    history = new_history()
    history.write([], [run(1, trace_id=TRACE), run(2, dimensions={"user": "4bf9", "tenant": "4bf9"}), run(3)])
    assert listed(history, q="4bf9") == [trace(2), TRACE]
    assert listed(history, q="4bf9", agent="shop", order="stored", before=2) == [TRACE]


def test_a_run_is_in_the_range_in_which_it_began(new_history):
    history = new_history()
    history.write([], [run(1, seconds=7200), run(2, seconds=60)])
    assert listed(history, began_until=iso(NOW - 3600)) == [trace(1)]
    assert listed(history, began_since=iso(NOW - 3600)) == [trace(2)]
    assert listed(history, since=iso(NOW - 3600)) == [trace(1), trace(2)]


def test_a_clock_that_is_ahead_does_not_keep_a_run_on_top(new_history):
    history = new_history()
    history.write([], [run(1, NOW + 300 * DAY, last_arrival=NOW - 60), run(2)])
    assert [line.trace_id for line in page(history).runs] == [trace(2), trace(1)]


def test_erased_and_expired_runs_leave_the_list_and_its_count(new_history):
    history = new_history()
    history.write([], [run(1, NOW - 400 * DAY), run(2), run(3, dimensions={"user": "alice"})])
    cursor = page(history, limit=1).next
    history.write(records=[erasure("user", "alice")])
    history.prune(NOW)
    assert (page(history).total, listed(history, q=trace(3)), listed(history, q="alice")) == (1, [], [])
    with pytest.raises(UserError, match="no longer stored"):
        page(history, before=cursor)


def test_runs_that_0_2_0_stored_are_found_by_name(tmp_path):
    path = tmp_path / "history.db"
    with closing(History(path, HistorySettings())) as history:
        history.write([], [run(1)])
    with closing(sqlite3.connect(path)) as db:
        db.executescript("UPDATE catalog SET traits = x''; PRAGMA user_version = 3")
        for column in ("appeared", *VERSION_SUMS):
            db.execute(f"ALTER TABLE shares DROP {column}")
    with closing(History(path, HistorySettings())) as history:
        assert page(history, q="refund").total == 1


def test_a_catalog_that_was_cut_short_is_completed(tmp_path):
    path = tmp_path / "history.db"
    with closing(History(path, HistorySettings())) as history:
        history.write([], [run(number) for number in range(5)])
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("DELETE FROM catalog WHERE id > 2")
    with closing(History(path, HistorySettings())) as history:
        assert listed(history) == [trace(number) for number in range(5)]


@pytest.mark.parametrize(
    ("model", "query", "problem"),
    [
        (ChangeQuery, {"by": "model,user"}, "give one grouping"),
        (CostQuery, {"by": "model,user"}, "give one grouping"),
        (RunQuery, {"before": 1, "last": True}, "only one of"),
        (RunQuery, {"began_since": "1h", "began_until": "2h"}, "must start before it ends"),
    ],
)
def test_what_cannot_be_answered_is_refused(model, query, problem):
    with pytest.raises(ValidationError, match=problem):
        model.model_validate(query)
