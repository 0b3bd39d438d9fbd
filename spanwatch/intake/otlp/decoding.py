"""Decodes OTLP requests, and checks each span's ids and times."""

import traceback
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from google.protobuf.message import DecodeError
from msgspec import Struct
from prometheus_client import Counter

from spanwatch.common.errors import UserError
from spanwatch.content.values import Memo
from spanwatch.intake.otlp import otlp_json, wire
from spanwatch.protocol.stamps import FINDINGS_SCOPE
from spanwatch.protocol.step import Step
from spanwatch.spans.extractors import Extractor, Extractors
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.own_phrases import GivenPhrases
from spanwatch.spans.reader import Reader, Tap
from spanwatch.spans.span import Span

EXTRACTOR_ERRORS = Counter(
    "spanwatch_extractor_errors_total", "Calls of an extractor that raised or gave no valid feature", ["extractor"]
)

MAX_DURATION = 366 * 86400.0
_NO_TRACE, _NO_SPAN = bytes(16), bytes(8)
_BAD_IDS = "a span's trace id must have 16 bytes and its span and parent ids 8, and they must not be zero"
_BAD_SPAN = "a span's attribute names or status could not be decoded"

_end = attrgetter("end")
Encoding = ModuleType  # `wire` or `otlp_json`, which give the parts of a request by functions of the same names
Origin = tuple[str, dict[str, str] | None]  # a resource's agent and dimensions


class Undecodable(UserError):
    """A request that is not OTLP. The message holds none of its content."""


class Decoded(Struct):
    """The good spans of a request, and how many others were refused and why."""

    steps: list[Step] = []
    rejected: int = 0
    reason: str = ""


class Intake:
    """An `arrival` of None gives each step its own end, as replay wants. Steps may share a `dimensions` dict."""

    def __init__(
        self, mapping: Mapping | None = None, extractors: Iterable[Extractor] = (), phrases: GivenPhrases = None
    ) -> None:
        self.reader = Reader(mapping, Extractors(extractors, lambda name: EXTRACTOR_ERRORS.labels(name).inc()), phrases)
        self.tap: Tap | None = None
        # In protobuf, resources and scopes are bytes that come again and again.
        self._origins: Memo[bytes, Origin] = Memo(lambda raw: self.origin(wire, raw))
        self._scopes = Memo(wire.scope_name)
        self._last_time = 0.0

    def protobuf(self, data: bytes, arrival: float | None) -> Decoded:
        try:
            return self.read_blocks(wire, wire.parse_spans(data).resource_spans, arrival)
        except (DecodeError, TypeError, UnicodeError):
            raise Undecodable("not an OTLP protobuf request for traces") from None
        except Exception as error:
            raise Undecodable(own_fault(error)) from None

    def json(self, data: bytes, arrival: float | None) -> Decoded:
        try:
            return self.read_blocks(otlp_json, otlp_json.parse_spans(data).resource_spans or (), arrival)
        except (ValueError, RecursionError) as error:
            raise Undecodable(f"not an OTLP JSON request for traces: {otlp_json.explain(error)}") from None
        except Exception as error:
            raise Undecodable(own_fault(error)) from None

    def origin(self, encoding: Encoding, resource: Any) -> Origin:
        return self.reader.resource(encoding.SOURCE, encoding.resource_attributes(resource))

    def read_blocks(self, encoding: Encoding, blocks: Iterable[Any], arrival: float | None) -> Decoded:
        decoded = Decoded()
        for block in blocks:
            origin = self._origins[block.resource] if encoding is wire else self.origin(encoding, block.resource)
            groups, first = block.scope_spans or (), len(decoded.steps)
            for group in groups:
                self._add(decoded, encoding, origin, group, arrival)
            if arrival is None and len(groups) > 1:
                put_in_order(decoded, first)
        return decoded

    def _add(self, decoded: Decoded, encoding: Encoding, origin: Origin, group: Any, arrival: float | None) -> None:
        scope = self._scopes[group.scope] if encoding is wire else encoding.scope_name(group.scope)
        if scope == FINDINGS_SCOPE:
            return
        agent, dimensions = origin
        read, source, steps, tap = self.reader.read, encoding.SOURCE, decoded.steps, self.tap
        spans = map(encoding.span_fields, group.spans or ())
        last_trace = last_parent = None
        trace_id = parent_id = ""
        for trace, span, parent, name, start, end, attributes, events, status, dropped in spans:
            if trace != last_trace or parent != last_parent:
                if len(trace) != 16 or trace == _NO_TRACE or len(parent) not in (0, 8):
                    decoded.rejected, decoded.reason = decoded.rejected + 1, _BAD_IDS
                    continue
                last_trace, last_parent = trace, parent
                trace_id, parent_id = trace.hex(), "" if parent == _NO_SPAN else parent.hex()
            if len(span) != 8 or span == _NO_SPAN:
                decoded.rejected, decoded.reason = decoded.rejected + 1, _BAD_IDS
                continue
            try:
                error = encoding.status_error(status) if status else None
                step = read(own := Span(source, scope, name, attributes, events, error, not parent_id, dropped))
            except (DecodeError, TypeError, KeyError, UnicodeError):
                decoded.rejected, decoded.reason = decoded.rejected + 1, _BAD_SPAN
                continue
            except Exception as fault:
                decoded.rejected, decoded.reason = decoded.rejected + 1, own_fault(fault)
                continue
            step.trace_id, step.span_id, step.parent_id = trace_id, span.hex(), parent_id
            start, end = start / 1e9, end / 1e9
            if not (start and start <= end <= start + MAX_DURATION):
                start = end = self._moment(start, end, arrival or (steps[-1].end if steps else None))
            step.start, step.end = start, end
            step.arrival = end if arrival is None else arrival
            step.dropped_attributes = dropped
            if not step.agent:
                step.agent = agent
            if dimensions:
                step.dimensions = dimensions | step.dimensions if step.dimensions else dimensions
            steps.append(step)
            if tap:
                tap(step, self.reader.content(own))
        if steps:
            self._last_time = steps[-1].arrival

    def _moment(self, start: float, end: float, near: float | None) -> float:
        """For a span whose times are missing or contradict each other: the more likely one, with no duration."""
        likely = near or self._last_time
        stated = [time for time in (start, end) if time]
        return min(stated, key=lambda time: abs(time - likely), default=likely) if likely else max(stated, default=0.0)


def own_fault(error: Exception) -> str:
    """Input that trips a bug of ours is refused, or it would come again for ever. The error's text may hold content."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"a fault in spanwatch itself: {type(error).__name__} at {Path(place.filename).name}:{place.lineno}"


def put_in_order(decoded: Decoded, first: int = 0) -> None:
    """A request groups spans by scope, and a download by anything. Replay needs the order in which they ended."""
    decoded.steps[first:] = sorted(decoded.steps[first:], key=_end)
