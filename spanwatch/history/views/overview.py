"""The state of things at a glance."""

from msgspec import Struct

from spanwatch.control.records import Incident
from spanwatch.history.store.database import Database
from spanwatch.history.store.schema import total
from spanwatch.history.views import audit, kills
from spanwatch.history.views.costs import Point, open_spend
from spanwatch.history.views.kills import KillLine, Savings
from spanwatch.history.views.listing import RunLine, find_runs
from spanwatch.history.views.query import Page, RunQuery, Window
from spanwatch.history.views.sums import ratio, within

_MINUTES = 60
_RATE_MINUTES = 5


class Overview(Struct):
    since: float
    live_runs: int
    usd_per_minute: float  # over the last five
    spend: list[Point]  # each of the last 60 minutes, open runs included
    runs: int  # closed in the window
    success_rate: float | None
    cost_usd: float | None
    unpriced_calls: int  # left out of the cost: they have no price, or no token counts
    open_incidents: int
    kills: int
    to_review: int  # counted up to 1,000
    saved: Savings
    live: list[RunLine]
    flagged: list[RunLine]
    incidents: list[Incident]
    latest_kills: list[KillLine]


def overview(db: Database, window: Window, assumed_calls: int, now: float) -> Overview:
    period, minute = within(db, window), int(now // 60)
    costs = dict(db.execute("SELECT minute, max(cost, 0) FROM spend WHERE minute > ?", (minute - _MINUTES,)))
    spend = [Point(60 * each, costs.get(each, 0.0)) for each in range(minute - _MINUTES + 1, minute + 1)]
    closed = total(period.usage("run").values())
    return Overview(
        since=period.since,
        live_runs=open_spend(db, window.agent)[0],
        usd_per_minute=sum(point.cost_usd for point in spend[-_RATE_MINUTES - 1 :]) / (_RATE_MINUTES + now % 60 / 60),
        spend=spend,
        runs=round(closed.runs),
        success_rate=ratio(closed.succeeded, closed.runs),
        cost_usd=closed.usd,
        unpriced_calls=round(closed.unpriced),
        open_incidents=audit.count_firing(db),
        kills=kills.count_kills(db, period.since),
        to_review=kills.count_unreviewed(db),
        saved=kills.savings(db, period.since, assumed_calls),
        live=find_runs(db, RunQuery(only=["open"], limit=8)).runs,
        flagged=find_runs(db, RunQuery(only=["flagged"], limit=8)).runs,
        incidents=audit.firing(db, 5),
        latest_kills=kills.recent_kills(db, Page(limit=5)).kills[:5],
    )
