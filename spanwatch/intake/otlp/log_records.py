"""Picks the GenAI events out of an OTLP request for logs. Of any other record, only the name is looked at."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from spanwatch.content.values import Value, label
from spanwatch.intake.otlp import otlp_json, wire
from spanwatch.intake.otlp.otlp_json import AnyValue, KeyValue, as_dict, id_bytes, whole
from spanwatch.spans.dialects.table import DETAILS
from spanwatch.spans.vocabulary import CHOICE_EVENT, EVALUATION, MESSAGE_EVENTS

DETAILS_EVENT = DETAILS.removesuffix("/")
EVALUATION_EVENT = EVALUATION + "result"
_WANTED = frozenset([*MESSAGE_EVENTS, CHOICE_EVENT, DETAILS_EVENT, EVALUATION_EVENT])
_NAME_KEY = "event.name"  # where the name stood before a record had a field for it


class LogEvent(Struct):
    name: str
    trace_id: bytes
    span_id: bytes
    nanoseconds: int
    scope: str
    resource: dict[str, Value]
    attributes: dict[str, Value]
    body: Value


class _JsonRecord(Struct, rename="camel"):
    event_name: Any = None
    trace_id: Any = None
    span_id: Any = None
    time_unix_nano: Any = None
    observed_time_unix_nano: Any = None
    attributes: list[KeyValue] | None = None
    body: AnyValue | None = None


class _JsonScopeLogs(Struct, rename="camel"):
    scope: otlp_json.Scope | None = None
    log_records: list[_JsonRecord] | None = None


class _JsonResourceLogs(Struct, rename="camel"):
    resource: otlp_json.Resource | None = None
    scope_logs: list[_JsonScopeLogs] | None = None


class _JsonLogs(Struct, rename="camel"):
    resource_logs: list[_JsonResourceLogs] | None = None


_decode_json = Decoder(_JsonLogs).decode


def from_protobuf(data: bytes) -> Iterator[LogEvent | None]:
    """One item for each record, which is None unless the record is such an event."""
    for block in wire.parse_logs(data).resource_logs:
        resource = _decoded(wire.parse_resource(block.resource).attributes)
        for group in block.scope_logs:
            scope = label(wire.scope_name(group.scope))
            for record in group.log_records:
                name = record.event_name.decode(errors="replace") or wire.decode_value(
                    record.attributes.get(_NAME_KEY, b"")
                )
                if name not in _WANTED:
                    yield None
                    continue
                time = record.time_unix_nano or record.observed_time_unix_nano
                content = _decoded(record.attributes), wire.decode_value(record.body)
                yield LogEvent(str(name), record.trace_id, record.span_id, time, scope, resource, *content)


def from_json(data: bytes) -> Iterator[LogEvent | None]:
    for block in otlp_json.decode(data, _decode_json).resource_logs or ():
        resource = as_dict(block.resource.attributes if block.resource else None)
        for group in block.scope_logs or ():
            scope = label(group.scope.name) if group.scope else ""
            for record in group.log_records or ():
                attributes = as_dict(record.attributes)
                name = str(record.event_name or attributes.get(_NAME_KEY))
                if name not in _WANTED:
                    yield None
                    continue
                ids = id_bytes(record.trace_id, 16), id_bytes(record.span_id, 8)
                time = whole(record.time_unix_nano) or whole(record.observed_time_unix_nano)
                body = as_dict([KeyValue("body", record.body)])["body"]
                yield LogEvent(name, *ids, time, scope, resource, attributes, body)


def _decoded(attributes: Any) -> dict[str, Value]:
    return {key: wire.decode_value(attributes[key]) for key in attributes}
