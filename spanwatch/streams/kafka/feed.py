"""The feed for a warehouse: closed runs, findings and erasures as JSON. docs/operate/warehouse.md describes each field.

Others read it, so within a version a field may be added, and none may be removed or change its meaning.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import nlargest
from typing import Any

import msgspec

from spanwatch.control.erasures import Erasures, whose_finding
from spanwatch.control.records import AnyRecord, Erasure, FindingRecord
from spanwatch.detectors.run import Call, Summary
from spanwatch.history.store.runs import began
from spanwatch.streams.kafka.outgoing import OutgoingRecord

VERSION = 1
MOST_USAGE = 500  # entries, so that a run fits in a Kafka record

_RUN = ("trace_id", "run_id", "agent", "name", "status", "start", "end", "failed", "killed", "dimensions", "actions")
_TOTALS = (
    *("llm_calls", "tool_calls", "tool_errors", "empty_results", "truncated_calls"),
    *("input_tokens", "cached_input_tokens", "output_tokens", "cost_usd", "left_out_calls"),
)
_USAGE = ("count", "failed", "input_tokens", "cached_input_tokens", "output_tokens")
_FINDING = (
    *("id", "time", "detector", "scope", "action", "severity", "withheld", "resolved", "agent", "subject", "tool"),
    *("run_id", "summary", "advice", "evidence", "dimensions", "cost_usd", "tokens"),
)


def for_warehouse(topic: str, items: Iterable[Summary | AnyRecord], erasures: Erasures) -> Iterator[OutgoingRecord]:
    """It leaves out what an erasure covers."""
    for item in items:
        if isinstance(item, Summary) and not erasures.cover(item.dimensions, began(item)):
            yield _record(topic, "run", item.trace_id, _run(item))
        elif isinstance(item, FindingRecord) and not erasures.cover_any(whose_finding(item)):
            yield _record(topic, "finding", item.trace_id or item.id, _finding(item))
        elif isinstance(item, Erasure):
            yield _record(topic, "erasure", item.id, _fields(item, ("id", "time", "dimension", "digest")))


def _record(topic: str, kind: str, key: str, fields: dict[str, Any]) -> OutgoingRecord:
    return OutgoingRecord(topic, msgspec.json.encode({"version": VERSION, "type": kind, **fields}), key.encode())


def _fields(source: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _run(run: Summary) -> dict[str, Any]:
    times = {"began": began(run), "first_arrival": run.first_arrival}
    more = {"revision": run.revision + run.kill_revision, "usage": _usage(run.calls)}
    return _fields(run, _RUN) | times | _fields(run.totals, _TOTALS) | more


def _usage(calls: list[Call]) -> list[dict[str, Any]]:
    groups: defaultdict[tuple[str, str], list[Call]] = defaultdict(list)
    for call in calls:
        groups[call.kind, call.name].append(call)
    entries: list[dict[str, Any]] = []
    for (kind, name), group in groups.items():
        costs = [call.cost_usd for call in group if call.cost_usd is not None]
        sums = {field: sum(getattr(call, field) for call in group) for field in _USAGE}
        entries.append({"kind": kind, "name": name, **sums, "cost_usd": sum(costs) if costs else None})
    return nlargest(MOST_USAGE, entries, key=lambda entry: (entry["cost_usd"] or 0.0, entry["count"]))


def _finding(finding: FindingRecord) -> dict[str, Any]:
    since = min(finding.whose.values(), default=finding.time)
    return _fields(finding, _FINDING) | {"trace_id": finding.trace_id or "", "began": since}
