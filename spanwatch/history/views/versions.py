"""Each agent's versions, each beside the one before."""

import json
from itertools import groupby, zip_longest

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


# Each measure's sum, what that is divided by, and its sum of squares unless it is a share.
_MEASURES = {
    "cost_usd": ("cost", "priced", "cost_squares"),
    "tokens": ("input_tokens + output_tokens", "runs", "token_squares"),
    "steps": ("calls", "runs", "call_squares"),
    "crashes": ("crashes", "iif(crashes IS NULL, 0, runs)", None),
    "failed_outcomes": ("failed_outcomes", "outcomes", None),
}
_ENOUGH = 30  # runs whose squares are known, to stand for a version whose older rows have none


def _sample_sql(amount: str, size: str, squares: str | None) -> str:
    def mean(column: str, rows: str = "") -> str:
        return f"total({column}) {rows} / total({size}) {rows}"

    variance = "NULL"
    if squares:
        known = f"FILTER (WHERE {squares} IS NOT NULL)"
        is_enough = f"total({size}) {known} >= min(total({size}), {_ENOUGH})"
        variance = f"iif({is_enough}, {mean(squares, known)} - {mean(amount, known)} * {mean(amount, known)}, NULL)"
    return f"json_array({mean(amount)}, total({size}), {variance})"


# A row that does not say when its first run came gives its hour or its day.
_NEWEST = f"""SELECT agent, dimension, count, name, first, runs, samples FROM (
    SELECT *, count(*) OVER lineage AS count, row_number() OVER (lineage ORDER BY first DESC, name DESC) AS place FROM (
        SELECT agent, dimension, name, min(coalesce(appeared, period)) AS first, total(runs) AS runs,
            json_array({", ".join(_sample_sql(*columns) for columns in _MEASURES.values())}) AS samples
        FROM shares WHERE dimension IN {VERSIONS} AND agent = coalesce(?, agent) GROUP BY dimension, name, agent
    ) WINDOW lineage AS (PARTITION BY agent, dimension)
) WHERE place <= ? ORDER BY agent, dimension, place"""


def versions(db: Database, query: VersionQuery) -> VersionList:
    lineages, shares = [], [name for name, (_, _, squares) in _MEASURES.items() if not squares]
    found = db.execute(_NEWEST, (query.agent, query.limit + 1))
    for (agent, dimension, count), rows in groupby(found, lambda row: row[:3]):
        lineages.append(lineage := Lineage(agent, dimension, count, []))
        newest = [row[3:] for row in rows]
        for (name, appeared, runs, samples), previous in zip_longest(newest[: query.limit], newest[1:]):
            after = [_sample(*each) for each in json.loads(samples)]
            before = [_sample(*each) for each in json.loads(previous[-1])] if previous else [Sample(0, 0)] * len(after)
            differences = compare_samples(dict(zip(_MEASURES, zip(before, after, strict=True), strict=True)), shares)
            lineage.versions.append(Version(name, appeared, round(runs), previous and previous[0], differences))
    return VersionList(lineages)


def _sample(mean: float | None, size: float, variance: float | None) -> Sample:
    """Adding and taking away leave dust, which may be below zero."""
    if mean is None:
        return Sample(0.0, 0)
    return Sample(max(mean, 0.0), size, None if variance is None or size < 2 else max(variance, 0) * size / (size - 1))
