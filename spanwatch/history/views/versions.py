"""Each agent's versions, each beside the one before."""

import json
from collections import defaultdict
from itertools import zip_longest
from typing import NamedTuple

from msgspec import Struct

from spanwatch.detectors.run import VERSIONS
from spanwatch.history.store.database import Database
from spanwatch.history.views.comparison import Difference, Sample, compare_samples
from spanwatch.history.views.query import VersionQuery


class Version(Struct):
    name: str
    appeared: float  # when its first run ended
    runs: int
    previous: str | None  # the version that appeared before it, which is each difference's `before`
    differences: list[Difference]  # cost_usd, tokens and steps a run, and the shares of crashes and failed_outcomes


class Lineage(Struct):
    agent: str
    dimension: str  # agent_version or prompt_version
    count: int  # of all its versions
    versions: list[Version]  # the newest first


class VersionList(Struct):
    lineages: list[Lineage]


class _Measured(NamedTuple):
    name: str
    appeared: float
    runs: int
    samples: list[Sample]


# Each measure's sum, what that is divided by, and its sum of squares unless it is a share.
_MEASURES = {
    "cost_usd": ("cost", "priced", "cost_squares"),
    "tokens": ("input_tokens + output_tokens", "runs", "token_squares"),
    "steps": ("calls", "runs", "call_squares"),
    "crashes": ("crashes", "iif(crashes IS NULL, 0, runs)", None),
    "failed_outcomes": ("failed_outcomes", "outcomes", None),
}
_APPEARED = "min(coalesce(appeared, period))"  # releases before 0.3.0 kept only the hour or the day
_ENOUGH = 30  # runs whose squares are known, to stand for a version that also has runs from such a release


def _sample_sql(amount: str, size: str, squares: str | None) -> str:
    def mean(column: str, rows: str = "") -> str:
        return f"total({column}) {rows} / total({size}) {rows}"

    variance = "NULL"
    if squares:
        known = f"FILTER (WHERE {squares} IS NOT NULL)"
        is_enough = f"total({size}) {known} >= min(total({size}), {_ENOUGH})"
        variance = f"iif({is_enough}, {mean(squares, known)} - {mean(amount, known)} * {mean(amount, known)}, NULL)"
    return f"json_array({mean(amount)}, total({size}), {variance})"


_ROWS = "FROM shares WHERE dimension = :dimension AND agent = coalesce(:agent, agent)"
# Ranking reads little of each row.
_NEWEST = f"""SELECT json_group_array(json_array(name, agent, count)) FROM (
    SELECT name, agent, count(*) OVER (PARTITION BY agent) AS count,
        row_number() OVER (PARTITION BY agent ORDER BY {_APPEARED} DESC, name DESC) AS place
    {_ROWS} GROUP BY name, agent
) WHERE place <= :limit + 1"""
# The pluses have SQLite read a name's rows once, however many agents share it.
_SUMS = f"""SELECT agent, name, {_APPEARED} AS first, total(runs),
        json_array({", ".join(_sample_sql(*columns) for columns in _MEASURES.values())})
    {_ROWS} AND name IN (SELECT json_extract(value, '$[0]') FROM json_each(:newest))
    AND (+name, +agent) IN (SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]') FROM json_each(:newest))
    GROUP BY name, agent ORDER BY first DESC, name DESC"""


def versions(db: Database, query: VersionQuery) -> VersionList:
    measured: defaultdict[tuple[str, str, int], list[_Measured]] = defaultdict(list)
    for dimension in VERSIONS:
        values = {"dimension": dimension, "agent": query.agent, "limit": query.limit}
        (newest,) = db.execute(_NEWEST, values).fetchone()
        counts = {agent: count for _, agent, count in json.loads(newest)}
        for agent, name, appeared, runs, sums in db.execute(_SUMS, values | {"newest": newest}):
            samples = [_sample(*each) for each in json.loads(sums)]
            measured[agent, dimension, counts[agent]].append(_Measured(name, appeared, round(runs), samples))
    return VersionList(
        [
            Lineage(*key, [_beside(*pair) for pair in zip_longest(newest[: query.limit], newest[1:])])
            for key, newest in sorted(measured.items())
        ]
    )


def _sample(mean: float | None, size: float, variance: float | None) -> Sample:
    """Adding and taking away leave dust, which may be below zero."""
    if mean is None:
        return Sample(0.0, 0)
    return Sample(max(mean, 0.0), size, None if variance is None or size < 2 else max(variance, 0) * size / (size - 1))


def _beside(version: _Measured, previous: _Measured | None) -> Version:
    earlier = previous.samples if previous else [Sample(0.0, 0)] * len(_MEASURES)
    pairs = dict(zip(_MEASURES, zip(earlier, version.samples, strict=True), strict=True))
    shares = [name for name, (_, _, squares) in _MEASURES.items() if not squares]
    differences = compare_samples(pairs, shares)
    return Version(version.name, version.appeared, version.runs, previous.name if previous else None, differences)
