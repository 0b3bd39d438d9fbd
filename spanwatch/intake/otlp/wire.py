"""OTLP's protobuf messages, described so that Python touches as little of a request as it can.

A `KeyValue` has the wire form of a map entry, so attributes are declared as maps from a name to the undecoded
value: C looks up the few that are wanted, and the bytes of a value can key a cache. Text is declared as bytes, or
under proto2 rules, so that one bad character does not fail a whole request.
"""

import re
from collections.abc import Container
from operator import attrgetter
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.logs.v1 import logs_pb2
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2

from spanwatch.content.values import Attributes, Value, flat, label
from spanwatch.spans.span import Source

_Field = descriptor_pb2.FieldDescriptorProto


def describe(unparsed: Container[str]) -> dict[str, Any]:
    """OTLP's message classes by name, in which the fields of these names are bytes."""
    pool = descriptor_pool.DescriptorPool()
    classes: dict[str, Any] = {}
    for module in (common_pb2, resource_pb2, trace_pb2, logs_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        file.syntax = "proto2"
        for message in [*file.message_type, *(inner for outer in file.message_type for inner in outer.nested_type)]:
            for field in message.field:
                if field.name == "attributes":
                    _make_map(message, field)
                elif field.name in unparsed or (field.type == _Field.TYPE_STRING and message.name != "Event"):
                    field.type = _Field.TYPE_BYTES
                    field.ClearField("type_name")
        pool.Add(file)
        described = pool.FindFileByName(file.name).message_types_by_name
        classes |= {name: message_factory.GetMessageClass(message) for name, message in described.items()}
    return classes


def _make_map(message: descriptor_pb2.DescriptorProto, field: _Field) -> None:
    entry = message.nested_type.add(name="AttributesEntry")
    entry.options.map_entry = True
    entry.field.add(name="key", number=1, type=_Field.TYPE_STRING, label=_Field.LABEL_OPTIONAL)
    entry.field.add(name="value", number=2, type=_Field.TYPE_BYTES, label=_Field.LABEL_OPTIONAL)
    field.type_name = entry.name


_CLASSES = describe(("resource", "scope", "status", "body", "links"))
parse_spans, parse_logs, _parse_value = (_CLASSES[name].FromString for name in ("TracesData", "LogsData", "AnyValue"))
span_fields = attrgetter(
    *("trace_id", "span_id", "parent_span_id", "name", "start_time_unix_nano", "end_time_unix_nano"),
    *("attributes", "events", "status", "dropped_attributes_count"),
)
_STRING_TAG, _INT_TAG = 0x0A, 0x18
_VARINT = re.compile(rb"[\x80-\xff]*[\x00-\x7f]").match
_OK = trace_pb2.Status(code=trace_pb2.Status.STATUS_CODE_OK).SerializeToString()


def record_fields(record: Any) -> tuple[Any, ...]:
    name, time = record.event_name.decode(errors="replace"), record.time_unix_nano or record.observed_time_unix_nano
    return name, record.trace_id, record.span_id, time, record.attributes, record.body


def resource_attributes(raw: bytes) -> Attributes:
    return _CLASSES["Resource"].FromString(raw).attributes


def scope_name(raw: bytes) -> str:
    return label(_CLASSES["InstrumentationScope"].FromString(raw).name.decode(errors="replace"))


def status_error(raw: bytes) -> str | None:
    """The message of a failed span's status, or None if the span did not fail."""
    if raw == _OK:
        return None
    status = _CLASSES["Status"].FromString(raw)
    return status.message.decode(errors="replace") if status.code == trace_pb2.Status.STATUS_CODE_ERROR else None


def _decode(raw: bytes) -> Value:
    """The Value of an encoded AnyValue. Text, which is most of them, needs no parser: it follows its length."""
    try:
        if raw[0] == _STRING_TAG:
            start = 2
            while raw[start - 1] > 0x7F:
                start += 1
            return raw[start:].decode("utf-8", "replace")
        message = _parse_value(raw)
        return message.int_value if raw[0] == _INT_TAG else flat(_plain(message))
    except (IndexError, DecodeError):
        return None


def _undecoded(raw: bytes) -> memoryview | Value:
    """As `_decode`, but text stays in UTF-8 and is not copied."""
    if not raw or raw[0] != _STRING_TAG:
        return _decode(raw)
    length = _VARINT(raw, 1)
    return memoryview(raw)[length.end() :] if length else None


def _plain(message: Any) -> Any:
    for field, value in message.ListFields():
        if field.name == "array_value":
            return [_plain(item) for item in value.values]
        if field.name == "kvlist_value":
            return {item.key.decode(errors="replace"): _plain(item.value) for item in value.values}
        return value.decode(errors="replace") if isinstance(value, bytes) else value
    return None


SOURCE = Source(_decode, _undecoded)
