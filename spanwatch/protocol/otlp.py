"""Writes OTLP requests for traces, as JSON and as protobuf."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from spanwatch.protocol.step import Step

if TYPE_CHECKING:
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

Attributes = Mapping[str, Any]  # text, numbers, booleans and lists of them. What is None is left out
Json = dict[str, Any]

_INTERNAL, _ERROR = 1, 2  # a span's kind, and a status's code


class OtlpSpan(NamedTuple):
    scope: str
    trace_id: str
    span_id: str
    parent_id: str
    name: str
    start: int  # Unix nanoseconds
    end: int
    attributes: Attributes
    error: str | None = None  # the message of its status, if it failed
    dropped_attributes: int = 0
    kind: int = _INTERNAL

    @classmethod
    def of(cls, step: Step, attributes: Attributes) -> "OtlpSpan":
        ids, times = (step.trace_id, step.span_id, step.parent_id), (round(step.start * 1e9), round(step.end * 1e9))
        return cls(
            step.source, *ids, step.name, *times, attributes, "" if step.failed else None, step.dropped_attributes
        )


def as_json(resource: Attributes, spans: Iterable[OtlpSpan]) -> Json:
    scopes: defaultdict[str, list[Json]] = defaultdict(list)
    for span in spans:
        fields = {
            "traceId": span.trace_id,
            "spanId": span.span_id,
            "parentSpanId": span.parent_id,
            "name": span.name,
            "kind": span.kind,
            "startTimeUnixNano": str(span.start),
            "endTimeUnixNano": str(span.end),
            "attributes": _json_pairs(span.attributes),
            "droppedAttributesCount": span.dropped_attributes,
            "status": {} if span.error is None else {"code": _ERROR, "message": span.error},
        }
        scopes[span.scope].append(fields)
    scope_spans = [{"scope": {"name": name}, "spans": each} for name, each in scopes.items()]
    return {"resourceSpans": [{"resource": {"attributes": _json_pairs(resource)}, "scopeSpans": scope_spans}]}


def _json_pairs(attributes: Attributes) -> list[Json]:
    return [{"key": key, "value": _json_value(value)} for key, value in attributes.items() if value is not None]


def _json_value(value: object) -> Json:
    match value:
        case str():
            return {"stringValue": value}
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value if math.isfinite(value) else json.dumps(value)}
    return {"arrayValue": {"values": list(map(_json_value, _items(value)))}}


def as_protobuf(resource: Attributes, spans: Iterable[OtlpSpan]) -> "ExportTraceServiceRequest":
    # Protobuf takes longer to load than a hook runs.
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    request, scopes = ExportTraceServiceRequest(), {}
    block = request.resource_spans.add()
    _add_pairs(block.resource.attributes, resource)
    for span in spans:
        if span.scope not in scopes:
            scopes[span.scope] = block.scope_spans.add(scope={"name": span.scope}).spans
        written = scopes[span.scope].add(
            trace_id=bytes.fromhex(span.trace_id),
            span_id=bytes.fromhex(span.span_id),
            parent_span_id=bytes.fromhex(span.parent_id),
            name=span.name,
            kind=span.kind,
            start_time_unix_nano=span.start,
            end_time_unix_nano=span.end,
            dropped_attributes_count=span.dropped_attributes,
            status=None if span.error is None else {"code": _ERROR, "message": span.error},
        )
        _add_pairs(written.attributes, span.attributes)
    return request


def _add_pairs(pairs: Any, attributes: Attributes) -> None:
    for key, value in attributes.items():
        if value is not None:
            _set_value(pairs.add(key=key).value, value)


def _set_value(target: Any, value: object) -> None:
    match value:
        case str():
            target.string_value = value
        case bool():
            target.bool_value = value
        case int() if -(2**63) <= value < 2**63:
            target.int_value = value
        case int() | float():
            target.double_value = value
        case _:
            target.array_value.SetInParent()
            for item in _items(value):
                _set_value(target.array_value.values.add(), item)


def _items(value: object) -> Iterable[object]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"an attribute must be text, a number, a boolean or a list, not {type(value).__name__}")
    return value
