"""OTLP's JSON form, with the spellings that Tempo and protobuf's own JSON printers use.

A span's own fields are typed loosely and checked later, so that one bad span does not fail its request.
"""

import json
import re
from base64 import b64decode
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import DecodeError, Struct, ValidationError
from msgspec.json import Decoder

from spanwatch.content.values import Value, flat, label
from spanwatch.spans.span import DECODED

T = TypeVar("T")
SOURCE = DECODED

_SNAKE_CASE = b'e_spans"'  # the end of "resource_spans" and of "scope_spans"
_WORD_BREAK = re.compile(r"_([a-z])")


class _Message(Struct, rename="camel", gc=False):
    pass


class AnyValue(_Message, rename="camel"):
    string_value: Any = None
    int_value: Any = None
    double_value: Any = None
    bool_value: Any = None
    array_value: "ArrayValue | None" = None
    kvlist_value: "KeyValueList | None" = None
    bytes_value: Any = None


class KeyValue(_Message):
    key: str = ""
    value: AnyValue | None = None


class ArrayValue(_Message):
    values: list[AnyValue | None] | None = None


class KeyValueList(_Message):
    values: list[KeyValue] | None = None


class JsonEvent(Struct, rename={"pairs": "attributes"}, gc=False):
    name: str | None = None
    pairs: list[KeyValue] | None = None

    @property
    def attributes(self) -> dict[str, Value]:
        return _as_dict(self.pairs)


class Status(_Message):
    code: Any = None
    message: Any = None


class Span(_Message):
    trace_id: Any = None
    span_id: Any = None
    parent_span_id: Any = None
    name: Any = None
    start_time_unix_nano: Any = None
    end_time_unix_nano: Any = None
    attributes: list[KeyValue] | None = None
    dropped_attributes_count: Any = None
    events: list[JsonEvent] | None = None
    status: Status | None = None


class LogRecord(_Message):
    event_name: Any = None
    trace_id: Any = None
    span_id: Any = None
    time_unix_nano: Any = None
    observed_time_unix_nano: Any = None
    attributes: list[KeyValue] | None = None
    body: AnyValue | None = None


class Scope(_Message):
    name: str | None = None


class Group(_Message):
    scope: Scope | None = None
    instrumentation_library: Scope | None = None  # the scope's name before OTLP 1.0
    spans: list[Span] | None = None
    log_records: list[LogRecord] | None = None

    def __post_init__(self) -> None:
        self.scope = self.scope or self.instrumentation_library


class Resource(_Message):
    attributes: list[KeyValue] | None = None


class Block(_Message):
    resource: Resource | None = None
    scope_spans: list[Group] | None = None
    instrumentation_library_spans: list[Group] | None = None
    scope_logs: list[Group] | None = None

    def __post_init__(self) -> None:
        self.scope_spans = self.scope_spans or self.instrumentation_library_spans


class _Request(_Message):
    resource_spans: list[Block] | None = None
    resource_logs: list[Block] | None = None


_decode_request = Decoder(_Request).decode


def parse_spans(data: bytes) -> _Request:
    return decode(data, _decode_request)


parse_logs = parse_spans


def span_fields(span: Span) -> tuple[Any, ...]:
    ids = _id_bytes(span.trace_id, 16), _id_bytes(span.span_id, 8), _id_bytes(span.parent_span_id, 8)
    name = span.name if type(span.name) is str else ""
    times = _whole(span.start_time_unix_nano), _whole(span.end_time_unix_nano)
    dropped = _whole(span.dropped_attributes_count) & 0xFFFFFFFF if span.dropped_attributes_count else 0
    return *ids, name, *times, _as_dict(span.attributes), span.events, span.status, dropped


def record_fields(record: LogRecord) -> tuple[Any, ...]:
    ids = _id_bytes(record.trace_id, 16), _id_bytes(record.span_id, 8)
    time = _whole(record.time_unix_nano) or _whole(record.observed_time_unix_nano)
    return str(record.event_name or ""), *ids, time, _as_dict(record.attributes), flat(_plain(record.body))


def resource_attributes(resource: Resource | None) -> dict[str, Value]:
    return _as_dict(resource.attributes if resource else None)


def scope_name(scope: Scope | None) -> str:
    return label(scope.name) if scope else ""


def decode(data: bytes, strict: Callable[[bytes], T]) -> T:
    """Decodes JSON as runtimes really write it. Raises ValueError or RecursionError."""
    if _SNAKE_CASE in data:
        return strict(_rewritten(data, _in_camel_case))
    try:
        return strict(data)
    except ValidationError:
        raise
    except (DecodeError, UnicodeError):
        return strict(_rewritten(data, None))


def _rewritten(data: bytes, object_hook: Callable[[dict[str, Any]], Any] | None) -> bytes:
    # JavaScript leaves half a surrogate pair where it cuts a long value, and Python writes a bare NaN.
    loose = json.loads(data.decode("utf-8-sig", "replace"), parse_constant=str, object_hook=object_hook)
    return json.dumps(loose, ensure_ascii=False).encode(errors="replace")


def _in_camel_case(fields: dict[str, Any]) -> dict[str, Any]:
    """Attributes' names are values in OTLP, so they stay as they are."""
    return {_WORD_BREAK.sub(lambda found: found[1].upper(), name): value for name, value in fields.items()}


def _as_dict(pairs: list[KeyValue] | None) -> dict[str, Value]:
    return {
        pair.key: text if (value := pair.value) and type(text := value.string_value) is str else flat(_plain(value))
        for pair in pairs or ()
    }


def _plain(value: AnyValue | None) -> Any:
    if value is None:
        return None
    try:
        if value.int_value is not None:
            return int(value.int_value)
        if value.double_value is not None:
            return float(value.double_value)
        if value.bytes_value is not None:
            return b64decode(value.bytes_value).decode(errors="replace")
    except (ValueError, TypeError, OverflowError):
        return None
    if value.array_value is not None:
        return [_plain(item) for item in value.array_value.values or ()]
    if value.kvlist_value is not None:
        return {pair.key: _plain(pair.value) for pair in value.kvlist_value.values or ()}
    return value.bool_value if value.string_value is None else value.string_value


def _id_bytes(text: Any, size: int) -> bytes:
    """An id in hex, as OTLP asks, or in base64, as protobuf's printers give it. A bad one has a wrong length."""
    try:
        if not text:
            return b""
        return bytes.fromhex(text) if len(text) == 2 * size else b64decode(text, b"-_") if text[-1] == "=" else b"?"
    except (ValueError, TypeError, KeyError):
        return b"?"


def _whole(value: Any) -> int:
    """A 64-bit number, as text or not. Nonsense is 0, which OTLP reads as unset."""
    try:
        number = int(value or 0)
    except (ValueError, TypeError, OverflowError):
        return 0
    return number if 0 <= number < 2**64 else 0


def status_error(status: Status | None) -> str | None:
    failed = status and status.code in (2, "2", "STATUS_CODE_ERROR", "ERROR", "Error")
    return str(status.message or "") if status and failed else None


def explain(error: Exception) -> str:
    """Why JSON was refused. These libraries name types and positions, never values."""
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:200]
