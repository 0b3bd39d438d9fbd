"""How agents, tools and models behave, now and usually."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from math import inf
from typing import Any

from msgspec import Struct

from spanwatch.detectors.outcome import succeeded
from spanwatch.history.store import histogram, steps
from spanwatch.history.store.database import Database
from spanwatch.history.store.rollups import DAY
from spanwatch.history.views.kills import steered_runs
from spanwatch.history.views.query import Window
from spanwatch.history.views.sums import Sums, between, end_of, ratio, start_of, total, usage, within
from spanwatch.protocol.step import Step

Published = Mapping[tuple[str, str, str], Any]

USUAL_DAYS = 7
MOST_ROWS = 200


class Spread(Struct):
    p50: float
    p95: float
    p99: float
    usual_p95: float | None  # over the week before the window


class Baseline(Struct):
    """The P99 that cost_spike judges runs by."""

    task_type: str
    usd: float | None
    tokens: float | None


class AgentHealth(Struct):
    agent: str
    runs: int
    success_rate: float | None
    loop_rate: float | None  # of runs
    steered_runs: int  # their agent took a hint
    recovered_runs: int  # of those
    tool_failure_rate: float | None  # of tool calls
    empty_rate: float | None
    truncation_rate: float | None  # of model calls
    cost_usd: float | None
    unpriced_calls: int  # left out of the cost: they have no price, or no token counts
    seconds: Spread | None
    run_cost_usd: Spread | None
    steps: Spread | None
    first_token_seconds: Spread | None
    baselines: list[Baseline]  # empty while warming up


class CallHealth(Struct):
    kind: str
    name: str
    calls: int
    failure_rate: float | None
    usual_failure_rate: float | None
    empty_rate: float | None
    truncation_rate: float | None
    seconds: Spread | None
    first_token_seconds: Spread | None


class _Spreads:
    """The histograms of one facet, merged by agent or by name, in the window and in the week before it."""

    def __init__(self, db: Database, window: Window, facet: str, by: str, *columns: str) -> None:
        self._now = self._merged(db, *within(db, window), facet, by, columns)
        self._usual = self._merged(db, *_before(db, window), facet, by, columns)

    @staticmethod
    def _merged(
        db: Database, condition: str, values: list[Any], facet: str, by: str, columns: tuple[str, ...]
    ) -> dict[tuple[str, str], int]:
        merged: dict[tuple[str, str], int] = defaultdict(int)
        # One row for each name: fetching costs more by the row than by the byte.
        joined = ", ".join(f"group_concat(nullif(hex({column}), ''))" for column in columns)
        query = f"SELECT {by}, {joined} FROM usage WHERE facet = ? AND {condition} GROUP BY 1"
        for key, *lists in db.execute(query, [facet, *values]):
            for column, packed in zip(columns, lists, strict=True):
                if packed:
                    merged[key, column] = sum(map(histogram.unpack, map(bytes.fromhex, packed.split(","))))
        return merged

    def of(self, key: str, column: str) -> Spread | None:
        latest = histogram.percentiles(self._now[key, column], 0.5, 0.95, 0.99)
        usual = histogram.percentiles(self._usual[key, column], 0.95)
        return Spread(latest[0], latest[1], latest[2], usual[0] if usual else None) if latest else None


def _before(db: Database, window: Window) -> tuple[str, list[Any]]:
    start = start_of(db, window)
    return between(start - USUAL_DAYS * DAY, start, window.agent)


def agents(db: Database, window: Window, published: Published, limit: int = MOST_ROWS) -> list[AgentHealth]:
    runs = usage(db, window, "run", "agent")
    models, tools, lookups = (usage(db, window, facet, "agent") for facet in ("model", "tool", "retrieval"))
    loops = usage(db, window, "detector", "iif(name = 'loop', agent, NULL)")
    spreads = _Spreads(db, window, "run", "agent", "seconds", "costs", "lengths")
    first_tokens = _Spreads(db, window, "model", "agent", "first_token")
    baselines = defaultdict(list)
    for (detector, agent, task_type), value in published.items():
        if detector.endswith("cost_baseline") and value:
            baselines[agent].append(Baseline(task_type, value["usd"], value["tokens"]))
    steered, recovered = Counter[str](), Counter[str]()
    for run in steered_runs(db, start_of(db, window), end_of(db, window) or inf):
        stayed_stuck = "kill" in run.actions.values() or "unfinished" in run.actions
        steered[run.agent] += 1
        recovered[run.agent] += succeeded(run) and not stayed_stuck
    healths = []
    for agent, sums in sorted(runs.items(), key=lambda item: -item[1].runs)[:limit]:
        model, tool = models.get(agent, Sums()), total([tools.get(agent, Sums()), lookups.get(agent, Sums())])
        healths.append(
            AgentHealth(
                agent=agent,
                runs=round(sums.runs),
                success_rate=ratio(sums.succeeded, sums.runs),
                loop_rate=ratio(loops.get(agent, Sums()).runs, sums.runs),
                steered_runs=steered[agent],
                recovered_runs=recovered[agent],
                tool_failure_rate=ratio(tool.failed, tool.calls),
                empty_rate=ratio(tool.empty, tool.calls),
                truncation_rate=ratio(model.truncated, model.calls),
                cost_usd=sums.usd,
                unpriced_calls=round(sums.unpriced),
                seconds=spreads.of(agent, "seconds"),
                run_cost_usd=spreads.of(agent, "costs"),
                steps=spreads.of(agent, "lengths"),
                first_token_seconds=first_tokens.of(agent, "first_token"),
                baselines=baselines[agent],
            )
        )
    return healths


def calls(db: Database, window: Window, limit: int = MOST_ROWS) -> list[CallHealth]:
    """Tools first, then models."""
    kinds = ("tool", "retrieval", "model", "embedding")
    return [each for kind in kinds for each in _calls(db, window, kind, limit)]


def _calls(db: Database, window: Window, kind: str, limit: int) -> Iterator[CallHealth]:
    spreads = _Spreads(db, window, kind, "name", "seconds", "first_token")
    condition, values = _before(db, window)
    query = f"SELECT name, total(failed) / total(calls) FROM usage WHERE facet = ? AND {condition} GROUP BY 1"
    usual = dict(db.execute(query, [kind, *values]))
    for name, sums in sorted(usage(db, window, kind).items(), key=lambda item: -item[1].calls)[:limit]:
        yield CallHealth(
            kind=kind,
            name=name,
            calls=round(sums.calls),
            failure_rate=ratio(sums.failed, sums.calls),
            usual_failure_rate=usual.get(name),
            empty_rate=ratio(sums.empty, sums.calls),
            truncation_rate=ratio(sums.truncated, sums.calls),
            seconds=spreads.of(name, "seconds"),
            first_token_seconds=spreads.of(name, "first_token"),
        )


def flagged_runs(db: Database, window: Window) -> dict[str, int]:
    """By detector."""
    return {detector: round(sums.runs) for detector, sums in usage(db, window, "detector").items()}


def known_agents(db: Database) -> list[str]:
    """Those that have sent spans lately, whether or not the spans made runs."""
    rows = db.execute("SELECT agent FROM latest ORDER BY time DESC LIMIT ?", (MOST_ROWS,))
    return sorted(agent for (agent,) in rows)


def latest_steps(db: Database, agent: str | None, most: int = 300) -> list[Step]:
    """The end of each agent's latest traces."""
    rows = db.execute(
        "SELECT traces FROM latest WHERE agent = coalesce(?, agent) ORDER BY time DESC LIMIT ?", (agent, MOST_ROWS)
    ).fetchall()
    each = max(2, 300 // (len(rows) or 1))
    recent = steps.load(db, {trace for (listed,) in rows for trace in json.loads(listed)[-each:]})
    return [step for trace in steps.by_trace(recent).values() for step in trace[-most:]]
