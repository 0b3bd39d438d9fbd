"""Reads the rollups."""

from collections.abc import Iterable
from math import ceil
from operator import add, sub
from typing import Any, NamedTuple

from spanwatch.history.store.database import Database
from spanwatch.history.store.rollups import DAY, HOUR, SUMS, period_of
from spanwatch.history.store.schema import get_mark
from spanwatch.history.views.query import Window

TOTALS = ", ".join(f"total({column})" for column in SUMS)


class Sums(NamedTuple):
    runs: float = 0
    succeeded: float = 0
    calls: float = 0
    failed: float = 0
    empty: float = 0
    truncated: float = 0
    input_tokens: float = 0
    cached_input_tokens: float = 0
    output_tokens: float = 0
    cost: float = 0
    priced: float = 0
    unpriced: float = 0

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*map(add, self, other))

    def minus(self, other: "Sums") -> "Sums":
        return Sums(*map(sub, self, other))

    @property
    def blank(self) -> bool:
        """Nothing but the dust that adding and subtracting leave."""
        return max(self.runs, self.calls, self.input_tokens, self.output_tokens, self.priced) < 1e-6

    @property
    def usd(self) -> float | None:
        return round(max(self.cost, 0.0), 12) if self.priced > 1e-6 else None


def total(parts: Iterable[Sums]) -> Sums:
    return Sums(*map(sum, zip(*parts, strict=True)))


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole and whole > 1e-12 else None


def start_of(db: Database, window: Window) -> int:
    """Rollups know only whole hours, and further back whole days, so a window starts at the edge of one."""
    return period_of(window.bounds[0], get_mark(db, "folded"))


def end_of(db: Database, window: Window) -> int | None:
    """Likewise it ends at the far edge of its last hour or day. None if it runs until now."""
    if not window.until or window.until == "all":
        return None
    until = window.bounds[1]
    width = DAY if until <= get_mark(db, "folded") else HOUR
    return ceil(until / width) * width


def within(db: Database, window: Window) -> tuple[str, list[Any]]:
    """The condition on a rollup table, and its values."""
    return between(start_of(db, window), window.bounds[1] if window.until else None, window.agent)


def between(start: float, end: float | None, agent: str | None) -> tuple[str, list[Any]]:
    given = {"period >= ?": start or None, "period < ?": end, "agent = ?": agent}
    used = {condition: value for condition, value in given.items() if value is not None}
    return " AND ".join(used) or "1", list(used.values())


def usage(db: Database, window: Window, facet: str, by: str = "name") -> dict[Any, Sums]:
    condition, values = within(db, window)
    rows = db.execute(f"SELECT {by}, {TOTALS} FROM usage WHERE facet = ? AND {condition} GROUP BY 1", [facet, *values])
    return {key: sums for key, *columns in rows if not (sums := Sums(*columns)).blank}
