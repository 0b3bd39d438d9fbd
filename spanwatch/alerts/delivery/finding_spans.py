"""Exports findings as spans in their runs' own traces, so that they show in a trace viewer."""

import asyncio
import logging
import re
from collections import deque
from itertools import islice
from urllib.parse import urlsplit

from spanwatch.alerts import metrics
from spanwatch.alerts.destinations.base import Retry, Transport, Undelivered
from spanwatch.alerts.secret import reveal
from spanwatch.alerts.settings import FindingSpans
from spanwatch.alerts.store import digest
from spanwatch.common.maps import BoundedMap
from spanwatch.control.records import FindingRecord
from spanwatch.protocol.otlp import OtlpSpan, as_protobuf
from spanwatch.protocol.stamps import FINDINGS_SCOPE

log = logging.getLogger(__name__)

_MOST_QUEUED = 10_000
_BATCH = 200
_IDS = re.compile("[0-9a-f]{32}/([0-9a-f]{16})?")
_RETRYABLE = (0, 429, 502, 503, 504)  # as OTLP says; 0 is a network error


class FindingExporter:
    """Best effort, as trace exporters are: the queue is bounded and is not saved."""

    def __init__(self) -> None:
        self._queue: deque[FindingRecord] = deque()
        self._seen = BoundedMap[str, None](_MOST_QUEUED)
        self._wake = asyncio.Event()

    def add(self, finding: FindingRecord) -> None:
        if finding.id in self._seen or not _IDS.fullmatch(f"{finding.trace_id}/{finding.span_id or ''}"):
            return
        self._seen.put(finding.id, None)
        if len(self._queue) >= _MOST_QUEUED:
            metrics.FINDING_SPANS.labels("dropped").inc()
        else:
            self._queue.append(finding)
            self._wake.set()

    async def run(self, settings: FindingSpans, transport: Transport) -> None:
        url = urlsplit(settings.url.get_secret_value())
        target = url._replace(path=url.path if url.path.strip("/") else "/v1/traces").geturl()
        headers = reveal(settings.headers) | {"Content-Type": "application/x-protobuf"}
        failures = 0
        while True:
            if not self._queue:
                self._wake.clear()
                await self._wake.wait()
            batch = [_span(finding) for finding in islice(self._queue, _BATCH)]
            request = as_protobuf({"service.name": "spanwatch"}, batch).SerializeToString()
            try:
                await transport.post(target, request, headers)
                outcome, failures = "delivered", 0
            except Undelivered as error:
                if not failures:
                    log.warning("Cannot export findings as spans: %s", error)
                outcome, failures = "dropped", failures + 1
                if isinstance(error, Retry) and error.status in _RETRYABLE:
                    await asyncio.sleep(max(error.after, min(failures**2 / 2, 60)))
                    continue
            metrics.FINDING_SPANS.labels(outcome).inc(len(batch))
            for _ in batch:
                self._queue.popleft()


def _span(finding: FindingRecord) -> OtlpSpan:
    fields = ("id", "detector", "action", "severity", "agent", "subject", "summary", "advice", "withheld")
    attributes = {name: value for name in fields if (value := getattr(finding, name))}
    attributes |= {f"evidence.{name}": value for name, value in finding.evidence.items() if value is not None}
    moment = int(max(finding.time, 0) * 1e9)
    return OtlpSpan(
        FINDINGS_SCOPE,
        finding.trace_id or "",
        digest(finding.id)[:16],  # derived, so that a repeat is the same span
        finding.span_id or "",
        f"spanwatch {finding.detector}: {finding.action}",
        moment,
        moment,
        {f"spanwatch.finding.{name}": value for name, value in attributes.items()},
        finding.summary if finding.action == "kill" else None,
    )
