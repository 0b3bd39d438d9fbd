"""The feed for a warehouse: closed runs, findings and erasures as JSON. docs/operate/warehouse.md describes each field.

Others read it, so within a version a field may be added, and none may be removed or change its meaning.
"""

from collections import defaultdict
from collections.abc import Iterable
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


class WarehouseFeed:
    """It leaves out what an erasure covers. With no topic it is off, and makes no records."""

    def __init__(self, topic: str | None, erasures: Erasures) -> None:
        self._topic, self._erasures = topic, erasures

    def runs(self, closed: Iterable[Summary]) -> list[OutgoingRecord]:
        if not self._topic:
            return []
        kept = (run for run in closed if not self._erasures.cover(run.dimensions, began(run)))
        return [_record(self._topic, "run", run.trace_id, _run(run)) for run in kept]

    def findings(self, records: Iterable[AnyRecord]) -> list[OutgoingRecord]:
        if not self._topic:
            return []
        found = (record for record in records if isinstance(record, FindingRecord))
        kept = (finding for finding in found if not self._erasures.cover_any(whose_finding(finding)))
        return [_record(self._topic, "finding", each.trace_id or each.id, _finding(each)) for each in kept]

    def erasure(self, order: Erasure) -> list[OutgoingRecord]:
        if not self._topic:
            return []
        return [_record(self._topic, "erasure", order.id, _fields(order, ("id", "time", "dimension", "digest")))]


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
