"""Reads the rollups."""

from collections import defaultdict
from collections.abc import Iterable
from math import ceil
from typing import Any, NamedTuple

from spanwatch.history.store import histogram
from spanwatch.history.store.database import Database
from spanwatch.history.store.rollups import DAY, HOUR, period_of
from spanwatch.history.store.schema import Sums, get_mark
from spanwatch.history.views.query import NO_END, Window

_TOTALS = ", ".join(f"total({column})" for column in Sums.__struct_fields__)


class Rollups(NamedTuple):
    """The rows of one period, and of one agent or all."""

    db: Database
    since: int
    until: int | None  # None if it runs until now
    agent: str | None

    def usage(self, facet: str, by: str = "name") -> dict[Any, Sums]:
        rows = self._select(f"{by}, {_TOTALS} FROM usage WHERE facet = ?", "GROUP BY 1", facet)
        return {key: sums for key, *columns in rows if not (sums := Sums(*columns)).blank}

    def of_agents(self, facet: str, by: str = "name") -> defaultdict[str, dict[Any, Sums]]:
        """The `usage` of each agent."""
        agents: defaultdict[str, dict[Any, Sums]] = defaultdict(dict)
        rows = self._select(f"agent, {by}, {_TOTALS} FROM usage WHERE facet = ?", "GROUP BY 1, 2", facet)
        for agent, key, *columns in rows:
            if (sums := Sums(*columns)).calls:  # else its runs were taken out again
                agents[agent][key] = sums
        return agents

    def histograms(self, facet: str, by: str, column: str) -> dict[str, histogram.Histogram]:
        # One row for each name: fetching costs more by the row than by the byte.
        joined = f"{by}, group_concat(hex({column})) FROM usage WHERE facet = ? AND {column} IS NOT NULL"
        rows = self._select(joined, "GROUP BY 1", facet)
        return {key: sum(map(histogram.unpack, map(bytes.fromhex, packed.split(",")))) for key, packed in rows}

    def leaders(self, dimension: str, measure: str, limit: int) -> list[str]:
        """A dimension may have a million values, so the database picks those with the most of a measure."""
        ranking = f"GROUP BY name ORDER BY {measure} DESC, name LIMIT {limit}"
        return [name for (name,) in self._select("name FROM shares WHERE dimension = ?", ranking, dimension)]

    def share(self, dimension: str, name: str) -> Sums:
        [row] = self._select(f"{_TOTALS} FROM shares WHERE dimension = ? AND name = ?", "", dimension, name)
        return Sums(*row)

    def _select(self, start: str, end: str, *values: str) -> Iterable[tuple[Any, ...]]:
        given = {"period >= ?": self.since or None, "period < ?": self.until, "agent = ?": self.agent}
        used = {condition: value for condition, value in given.items() if value is not None}
        return self.db.execute(f"SELECT {' AND '.join([start, *used])} {end}", [*values, *used.values()])


def within(db: Database, window: Window) -> Rollups:
    """Rollups know only whole hours, and further back whole days, so a window is widened to their edges."""
    (since, until), folded = window.bounds, get_mark(db, "folded")
    width = DAY if until <= folded else HOUR
    return Rollups(db, period_of(since, folded), ceil(until / width) * width if until < NO_END else None, window.agent)


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole and whole > 1e-12 else None
