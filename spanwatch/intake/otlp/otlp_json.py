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

from spanwatch.content.values import Value, to_json

T = TypeVar("T")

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
        return as_dict(self.pairs)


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


class Scope(_Message):
    name: str | None = None


class ScopeSpans(_Message):
    scope: Scope | None = None
    instrumentation_library: Scope | None = None
    spans: list[Span] | None = None


class Resource(_Message):
    attributes: list[KeyValue] | None = None


class ResourceSpans(_Message):
    resource: Resource | None = None
    scope_spans: list[ScopeSpans] | None = None
    instrumentation_library_spans: list[ScopeSpans] | None = None


class JsonRequest(_Message):
    resource_spans: list[ResourceSpans] | None = None


decode_request = Decoder(JsonRequest).decode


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


def as_dict(pairs: list[KeyValue] | None) -> dict[str, Value]:
    return {
        pair.key: text if (value := pair.value) and type(text := value.string_value) is str else flat(_plain(value))
        for pair in pairs or ()
    }


def flat(value: Any) -> Value:
    return to_json(value) if type(value) in (bool, list, dict) else value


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


def id_bytes(text: Any, size: int) -> bytes:
    """An id in hex, as OTLP asks, or in base64, as protobuf's printers give it. A bad one has a wrong length."""
    try:
        if not text:
            return b""
        return bytes.fromhex(text) if len(text) == 2 * size else b64decode(text, b"-_") if text[-1] == "=" else b"?"
    except (ValueError, TypeError, KeyError):
        return b"?"


def whole(value: Any) -> int:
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
