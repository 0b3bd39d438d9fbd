import random
from urllib.parse import parse_qs, urlsplit

import pytest
from pydantic import ValidationError

from spanwatch.history import History
from spanwatch.history.store import rollups
from spanwatch.history.views import costs
from spanwatch.history.views.changes import Changes, changes
from spanwatch.history.views.listing import RunLine, find_runs
from spanwatch.history.views.query import ChangeQuery, CostQuery, RunQuery
from spanwatch.history.views.sums import within
from spanwatch.web.console.rendering import counted_runs
from tests.history.making import DAY, NOW, run

MIDNIGHT = NOW - NOW % DAY


@pytest.fixture(autouse=True)
def clock(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("spanwatch.common.clock.now", lambda: NOW)


def compared(history: History, **query: object) -> Changes:
    with history.read() as db:
        return changes(db, ChangeQuery.model_validate(query))


def opened(history: History, address: str) -> list[RunLine]:
    """All the runs behind a link, read a few at a time."""
    given = {
        name: values if name in ("only", "where") else values[0]
        for name, values in parse_qs(urlsplit(address).query).items()
    }
    lines, before = [], None
    with history.read() as db:
        while True:
            page = find_runs(db, RunQuery.model_validate(given | {"limit": 7, "before": before}))
            lines, before = lines + page.runs, page.next
            if before is None:
                return lines


def test_today_is_set_against_the_same_hours_of_yesterday_with_the_largest_change_first(new_history) -> None:
    history = new_history()
    spent = [
        *(("steady", NOW - DAY, 9.0), ("steady", NOW, 9.5), ("steady", NOW - DAY + 7200, 50.0)),
        *(("gone", NOW - DAY, 3.0), ("dearer", NOW - DAY, 1.0), ("dearer", MIDNIGHT, 6.0), ("new", NOW, 2.0)),
    ]
    history.write((), [run(n, at, cost, dimensions={"tenant": name}) for n, (name, at, cost) in enumerate(spent)])
    view = compared(history, by="tenant")
    assert [(row.name, row.change_usd, row.change) for row in view.rows] == [
        ("dearer", 5.0, 5.0),
        ("gone", -3.0, -1.0),
        ("new", 2.0, None),
        ("steady", 0.5, pytest.approx(0.5 / 9)),
    ]
    assert (view.total.before.cost_usd, view.total.after.cost_usd) == (13.0, 17.5)


def fill(history: History, seed: int) -> None:
    rng = random.Random(seed)
    runs = [
        run(
            number,
            NOW - rng.uniform(0, rng.choice([2, 16]) * DAY),
            rng.choice([0.25, 0.25, rng.random()]),
            rng.randint(1, 3),
            agent=rng.choice(["shop", "bot[prod]"]),
            dimensions=rng.choice([{}, {"tenant": rng.choice(["a", "b=c", "(none)", "d", "e"])}]),
            status=rng.choice(["finished"] * 5 + ["open"]),
        )
        for number in range(400)
    ]
    history.write((), runs)
    history.prune(NOW)


PERIODS = [{}, {"since": "yesterday", "until": "today"}, {"since": "3h"}, {"since": "24h"}, {"since": "7d"}]


@pytest.mark.parametrize("seed", range(3))
def test_rows_add_up_and_each_opens_exactly_its_runs_most_expensive_first(new_history, seed: int) -> None:
    history = new_history()
    fill(history, seed)
    for period in PERIODS:
        for by, limit, agent in (("agent", 50, None), ("tenant", 50, "shop"), ("tenant", 2, None), ("model", 50, None)):
            view = compared(history, by=by, limit=limit, agent=agent, **period)
            assert view.before.until - view.before.since == view.after.until - view.after.since
            assert sum(row.change_usd for row in view.rows) == pytest.approx(view.total.change_usd)
            for row, side in ((row, side) for row in view.rows for side in ("before", "after")):
                bounds, spend = getattr(view, side), getattr(row, side)
                if address := counted_runs(by, row, agent, bounds.since, bounds.until):
                    paid = [line.cost_usd for line in opened(history, address)]
                    assert paid == sorted(paid, reverse=True)
                    assert sum(paid) == pytest.approx(spend.cost_usd)
                    assert spend.runs in (None, len(paid))
                else:
                    assert row.name == "(all others)"


@pytest.mark.parametrize("period", [{"since": "90m"}, {"since": "5d", "until": "3d"}, {"since": "20h", "until": "5h"}])
def test_so_does_a_row_of_the_cost_table(new_history, period: dict[str, str]) -> None:
    history = new_history()
    fill(history, 1)
    query = CostQuery(by="tenant", **period)
    with history.read() as db:
        table, until = costs.breakdown(db, query), within(db, query).until
    assert table.rows
    for row in table.rows:
        assert len(opened(history, counted_runs("tenant", row, None, table.since, until))) == row.runs


def test_a_period_that_ends_with_the_calendar_has_links_too(new_history) -> None:
    history = new_history()
    history.write([], [run(1)])
    query = CostQuery(until="9999-12-31T23:59")
    with history.read() as db:
        table, until = costs.breakdown(db, query), within(db, query).until
    assert len(opened(history, counted_runs("agent", table.rows[0], None, table.since, until))) == 1


def test_older_periods_are_compared_in_whole_days(new_history) -> None:
    history = new_history()
    fill(history, 1)
    view = compared(history, since="7d")
    assert (view.before.since, view.after.since, view.after.until) == (
        MIDNIGHT - 14 * DAY,
        MIDNIGHT - 7 * DAY,
        MIDNIGHT,
    )
    assert compared(history, since="3h").after.until == NOW + rollups.HOUR / 2


@pytest.mark.parametrize("period", [{"since": "all"}, {"since": "2099-01-01"}, {"since": "1h", "until": "2h"}])
def test_a_period_with_none_before_it_is_refused(period: dict[str, str]) -> None:
    with pytest.raises(ValidationError, match="since must be a time in the past"):
        ChangeQuery(**period)
