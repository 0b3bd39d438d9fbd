"""How agents, tools and models behave, now and usually."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from math import inf
from typing import Any

from msgspec import Struct

from spanwatch.detectors.outcome import succeeded
from spanwatch.history.store import histogram, steps
from spanwatch.history.store.database import Database
from spanwatch.history.store.rollups import DAY
from spanwatch.history.store.schema import Sums, total
from spanwatch.history.views.kills import steered_runs
from spanwatch.history.views.query import Window
from spanwatch.history.views.sums import Rollups, ratio, within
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


def _week_before(period: Rollups) -> Rollups:
    return period._replace(since=period.since - USUAL_DAYS * DAY, until=period.since)


def _spreads(period: Rollups, facet: str, by: str, column: str) -> dict[str, Spread]:
    usual, spreads = _week_before(period).histograms(facet, by, column), {}
    for key, counted in period.histograms(facet, by, column).items():
        if latest := histogram.percentiles(counted, 0.5, 0.95, 0.99):
            before = histogram.percentiles(usual.get(key, 0), 0.95)
            spreads[key] = Spread(latest[0], latest[1], latest[2], before[0] if before else None)
    return spreads


def agents(db: Database, window: Window, published: Published, limit: int = MOST_ROWS) -> list[AgentHealth]:
    period = within(db, window)
    runs, models, tools, lookups = (period.usage(facet, "agent") for facet in ("run", "model", "tool", "retrieval"))
    loops = period.usage("detector", "iif(name = 'loop', agent, NULL)")
    seconds, costs, lengths = (_spreads(period, "run", "agent", column) for column in ("seconds", "costs", "lengths"))
    first_tokens = _spreads(period, "model", "agent", "first_token")
    baselines = defaultdict(list)
    for (detector, agent, task_type), value in published.items():
        if detector.endswith("cost_baseline") and value:
            baselines[agent].append(Baseline(task_type, value["usd"], value["tokens"]))
    steered, recovered = Counter[str](), Counter[str]()
    for run in steered_runs(db, period.since, period.until or inf):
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
                seconds=seconds.get(agent),
                run_cost_usd=costs.get(agent),
                steps=lengths.get(agent),
                first_token_seconds=first_tokens.get(agent),
                baselines=baselines[agent],
            )
        )
    return healths


def calls(db: Database, window: Window, limit: int = MOST_ROWS) -> list[CallHealth]:
    """Tools first, then models."""
    period, healths = within(db, window), []
    for kind in ("tool", "retrieval", "model", "embedding"):
        seconds, first_tokens = (_spreads(period, kind, "name", column) for column in ("seconds", "first_token"))
        usual = {name: ratio(sums.failed, sums.calls) for name, sums in _week_before(period).usage(kind).items()}
        healths += [
            CallHealth(
                kind=kind,
                name=name,
                calls=round(sums.calls),
                failure_rate=ratio(sums.failed, sums.calls),
                usual_failure_rate=usual.get(name),
                empty_rate=ratio(sums.empty, sums.calls),
                truncation_rate=ratio(sums.truncated, sums.calls),
                seconds=seconds.get(name),
                first_token_seconds=first_tokens.get(name),
            )
            for name, sums in sorted(period.usage(kind).items(), key=lambda item: -item[1].calls)[:limit]
        ]
    return healths


def flagged_runs(db: Database, window: Window) -> dict[str, int]:
    """By detector."""
    return {detector: round(sums.runs) for detector, sums in within(db, window).usage("detector").items()}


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
