"""Writes OTLP requests for traces, as JSON and as protobuf."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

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


def as_protobuf(resource: Attributes, spans: Iterable[OtlpSpan]) -> "ExportTraceServiceRequest":
    # Protobuf takes longer to load than a hook runs.
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    return ExportTraceServiceRequest(**_request(resource, spans))


def as_json(resource: Attributes, spans: Iterable[OtlpSpan]) -> Json:
    return cast(Json, _for_json(_request(resource, spans)))


def _for_json(node: object, field: str = "") -> object:
    """OTLP's JSON has names in camel case, ids in hex, and as text the numbers that JSON cannot hold."""
    match node:
        case dict():
            return {_camel_case(name): _for_json(value, name) for name, value in node.items() if value is not None}
        case list():
            return list(map(_for_json, node))
        case bytes():
            return node.hex()
        case int() | float() if field.endswith(("int_value", "nano")) or not math.isfinite(node):
            return json.dumps(node)
    return node


@cache
def _camel_case(name: str) -> str:
    return name[0] + name.title().replace("_", "")[1:]


def _request(resource: Attributes, spans: Iterable[OtlpSpan]) -> Json:
    scopes: defaultdict[str, list[Json]] = defaultdict(list)
    for span in spans:
        fields = {
            "trace_id": bytes.fromhex(span.trace_id),
            "span_id": bytes.fromhex(span.span_id),
            "parent_span_id": bytes.fromhex(span.parent_id),
            "name": span.name,
            "kind": span.kind,
            "start_time_unix_nano": span.start,
            "end_time_unix_nano": span.end,
            "attributes": _pairs(span.attributes),
            "dropped_attributes_count": span.dropped_attributes,
            "status": None if span.error is None else {"code": _ERROR, "message": span.error},
        }
        scopes[span.scope].append(fields)
    scope_spans = [{"scope": {"name": name}, "spans": each} for name, each in scopes.items()]
    return {"resource_spans": [{"resource": {"attributes": _pairs(resource)}, "scope_spans": scope_spans}]}


def _pairs(attributes: Attributes) -> list[Json]:
    return [{"key": key, "value": _value(value)} for key, value in attributes.items() if value is not None]


def _value(value: object) -> Json:
    match value:
        case str():
            return {"string_value": value}
        case bool():
            return {"bool_value": value}
        case int() if -(2**63) <= value < 2**63:
            return {"int_value": value}
        case int() | float():
            return {"double_value": value}
        case list() | tuple():
            return {"array_value": {"values": list(map(_value, value))}}
    raise TypeError(f"an attribute must be text, a number, a boolean or a list, not {type(value).__name__}")
