"""Runs and records made by hand, and what a reader would see of them."""

from typing import Any

import msgspec

from spanwatch.control.records import Erasure, FindingRecord, Signal, digest
from spanwatch.detectors.run import Call, Summary
from spanwatch.engine.ledger.tally import total
from spanwatch.history import History
from spanwatch.history.views import costs, health
from spanwatch.history.views.detail import RunDetail, run_detail
from spanwatch.history.views.listing import find_runs
from spanwatch.history.views.query import CostQuery, RunQuery, StepQuery, Window
from spanwatch.protocol.step import Step
from spanwatch.settings import Settings
from spanwatch.streams.replay import Replay
from spanwatch.testing import Trace

NOW = 1_800_001_800.0  # half past an hour
DAY = 86400


def trace(number: int) -> str:
    return f"{0xABCDEF0000 + number:032x}"


def run(
    number: int, at: float = NOW, cost: float = 0.25, turns: int = 1, seconds: float = 2, **changes: Any
) -> Summary:
    """Each turn is a model call at `cost`, and a tool call."""
    width = seconds / turns / 2
    calls = [
        Call("tool", "search", start, start + width)
        if half % 2
        else Call("model", "m", start, start + width, 100, 25, 8, cost)
        for half in range(2 * turns)
        for start in [at - seconds + half * width]
    ]
    summary = Summary(
        *(trace(number), "", "shop", "refund", "finished", 2 * turns + 1, at - seconds, at, at),
        *(False, total(calls), {}, {}, False, calls),
    )
    return msgspec.structs.replace(summary, **changes)


def replayed(*traces: Trace) -> list[Summary]:
    """The runs that the engine makes of these traces."""
    replay = Replay(Settings())
    results = replay.run(replay.intake.protobuf(each.protobuf(), None).steps for each in traces)
    return [result for result in results if isinstance(result, Summary)]


def steps_of(summary: Summary) -> list[Step]:
    return [
        Step(
            *(summary.trace_id, f"{at:016x}", "", summary.agent, call.kind, call.name, call.start, call.end, call.end),
            dimensions=summary.dimensions,
        )
        for at, call in enumerate(summary.calls)
    ]


def found(summary: Summary, /, **changes: Any) -> FindingRecord:
    fields = {"id": f"f{summary.trace_id[-4:]}", "detector": "loop", "scope": "run", "action": "kill", "span_id": None}
    fields |= {"agent": summary.agent, "trace_id": summary.trace_id, "time": summary.last_arrival}
    return FindingRecord(**fields | {"summary": "It loops.", "dimensions": summary.dimensions} | changes)


def signal(summary: Summary, **changes: Any) -> Signal:
    fields = {"id": found(summary).id, "action": "kill", "trace_id": summary.trace_id, "run_id": "", "detector": "loop"}
    return Signal(**fields | {"reason": "It loops.", "expires": NOW + 1, "time": summary.last_arrival} | changes)


def erasure(dimension: str, value: str, time: float = NOW + 10) -> Erasure:
    return Erasure(id=f"e{time}", dimension=dimension, digest=digest(dimension, value), author="dpo", time=time)


def table(history: History, by: str, since: str = "all", **query: Any) -> dict[str, float | None]:
    with history.read() as db:
        return {row.name: row.cost_usd for row in costs.breakdown(db, CostQuery(by=by, since=since, **query)).rows}


def listed(history: History, **query: Any) -> list[str]:
    with history.read() as db:
        return sorted(line.trace_id for line in find_runs(db, RunQuery(limit=5000, **query)).runs)


def detail(history: History, number: int, **query: Any) -> RunDetail | None:
    with history.read() as db:
        return run_detail(db, trace(number), StepQuery(**query), lambda step: step.cost_usd)


def everything(history: History) -> object:
    """All the reports, for comparing two histories."""
    window = Window(since="all")
    with history.read() as db:
        tables = [costs.breakdown(db, CostQuery(by=by, since="all")) for by in costs.groupings(db).by]
        lines = sorted(find_runs(db, RunQuery()).runs, key=lambda line: line.trace_id)
        agents = sorted(health.agents(db, window, {}), key=lambda agent: agent.agent)
        return tables, lines, agents, health.calls(db, window)
