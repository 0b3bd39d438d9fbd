"""OTLP's protobuf messages, described so that Python touches as little of a request as it can.

A `KeyValue` has the wire form of a map entry, so attributes are declared as maps from a name to the undecoded
value: C looks up the few that are wanted, and the bytes of a value can key a cache. Text is declared as bytes, or
under proto2 rules, so that one bad character does not fail a whole request.
"""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.logs.v1 import logs_pb2
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2

from spanwatch.content.values import Value, to_json

_Field = descriptor_pb2.FieldDescriptorProto
_BYTES, _MAP = "bytes", "map"
# Each message that we read, from opentelemetry-proto, with its wanted fields and how they differ from there.
_MESSAGES: dict[type[Message], dict[str, str]] = {
    trace_pb2.TracesData: {"resource_spans": ""},
    trace_pb2.ResourceSpans: {"resource": _BYTES, "scope_spans": ""},
    trace_pb2.ScopeSpans: {"scope": _BYTES, "spans": ""},
    trace_pb2.Span: {
        **dict.fromkeys(("trace_id", "span_id", "parent_span_id", "start_time_unix_nano", "end_time_unix_nano"), ""),
        **{"name": _BYTES, "status": _BYTES, "attributes": _MAP, "dropped_attributes_count": "", "events": ""},
    },
    trace_pb2.Span.Event: {"name": "", "attributes": _MAP},
    trace_pb2.Status: {"message": _BYTES, "code": ""},
    logs_pb2.LogsData: {"resource_logs": ""},
    logs_pb2.ResourceLogs: {"resource": _BYTES, "scope_logs": ""},
    logs_pb2.ScopeLogs: {"scope": _BYTES, "log_records": ""},
    logs_pb2.LogRecord: {
        **dict.fromkeys(("trace_id", "span_id", "time_unix_nano", "observed_time_unix_nano"), ""),
        **{"event_name": _BYTES, "attributes": _MAP, "body": _BYTES},
    },
    resource_pb2.Resource: {"attributes": _MAP},
    common_pb2.InstrumentationScope: {"name": _BYTES},
    common_pb2.AnyValue: {
        **dict.fromkeys(("bool_value", "int_value", "double_value", "bytes_value", "array_value", "kvlist_value"), ""),
        "string_value": _BYTES,
    },
    common_pb2.ArrayValue: {"values": ""},
    common_pb2.KeyValueList: {"values": ""},
    common_pb2.KeyValue: {"key": _BYTES, "value": ""},
}


def _describe() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="wire.proto", package="wire", syntax="proto2")
    for original, fields in _MESSAGES.items():
        descriptor: Any = original.DESCRIPTOR
        message = file.message_type.add(name=descriptor.name)
        for name, change in fields.items():
            source = descriptor.fields_by_name[name]
            repeated = name.endswith(("spans", "logs", "records", "events", "attributes", "values"))
            field = message.field.add(name=name, number=source.number, type=source.type)
            field.label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            if change == _BYTES:
                field.type = _Field.TYPE_BYTES
            elif change == _MAP:
                entry = message.nested_type.add(name="AttributesEntry")
                entry.options.map_entry = True
                entry.field.add(name="key", number=1, type=_Field.TYPE_STRING, label=_Field.LABEL_OPTIONAL)
                entry.field.add(name="value", number=2, type=_Field.TYPE_BYTES, label=_Field.LABEL_OPTIONAL)
                field.type_name = f".wire.{descriptor.name}.AttributesEntry"
            elif source.message_type:
                field.type_name = f".wire.{source.message_type.name}"
            elif source.enum_type:
                field.type = _Field.TYPE_INT32
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_pool = _describe()


def _parser(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"wire.{name}")).FromString


parse_request, parse_resource, _parse_scope = map(_parser, ("TracesData", "Resource", "InstrumentationScope"))
parse_logs, _parse_status, _parse_value = map(_parser, ("LogsData", "Status", "AnyValue"))
_STRING_TAG, _INT_TAG = 0x0A, 0x18
_VARINT = re.compile(rb"[\x80-\xff]*[\x00-\x7f]").match
_OK = trace_pb2.Status(code=trace_pb2.Status.STATUS_CODE_OK).SerializeToString()


def scope_name(raw: bytes) -> str:
    name: bytes = _parse_scope(raw).name
    return name.decode(errors="replace")


def status_error(raw: bytes) -> str | None:
    """The message of a failed span's status, or None if the span did not fail."""
    if raw == _OK:
        return None
    status = _parse_status(raw)
    return status.message.decode(errors="replace") if status.code == trace_pb2.Status.STATUS_CODE_ERROR else None


def decode_value(raw: bytes) -> Value:
    """The Value of an encoded AnyValue. Text, which is most of them, needs no parser: it follows its length."""
    try:
        if raw[0] == _STRING_TAG:
            start = 2
            while raw[start - 1] > 0x7F:
                start += 1
            return raw[start:].decode("utf-8", "replace")
        message = _parse_value(raw)
        value = message.int_value if raw[0] == _INT_TAG else _plain(message)
    except (IndexError, DecodeError):
        return None
    return to_json(value) if type(value) in (bool, list, dict) else value


def undecoded_text(raw: bytes) -> memoryview | Value:
    """As `decode_value`, but text stays in UTF-8 and is not copied."""
    if raw[:1] != bytes([_STRING_TAG]):
        return decode_value(raw)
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
