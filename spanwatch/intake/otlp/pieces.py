"""Cuts a large OTLP request of spans or logs into small ones, without decoding those."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
from google.protobuf.message import DecodeError
from msgspec import Raw

from spanwatch.intake.otlp import wire

WHOLE_BYTES = 256 * 1024  # a request up to this size is not worth cutting
PIECE_BYTES = 64 * 1024  # one span alone may be larger
HUGE_BYTES = 2 * 2**20  # of one span


class Outline(NamedTuple):
    """A request has blocks, a block has a resource and groups, and a group has a scope and undecoded spans.

    Logs go by the same names here.
    """

    request: Any
    block: Any
    group: Any
    parse: Callable[[bytes], Any]
    encode: Callable[[Any], bytes]


def _protobuf_outline() -> Outline:
    """Spans and logs have the same field numbers."""
    classes = wire.describe(unparsed=("resource", "scope", "spans"))
    request, block, group = (classes[name] for name in ("TracesData", "ResourceSpans", "ScopeSpans"))
    return Outline(request, block, group, request.FromString, request.SerializeToString)


def _json_outline(blocks: str, groups: str, items: str) -> Outline:
    """Takes the names of the three lists. Unusual JSON, such as that in snake case, does not fit it."""

    def level(own: str, name: str, json_name: str, of: Any) -> Any:
        fields = [(own, Raw, Raw(b"null")), (name, list[of], []), ("schemaUrl", str | None, None)]
        return msgspec.defstruct(name, fields, rename={name: json_name}, forbid_unknown_fields=True, gc=False)

    group = level("scope", "spans", items, Raw)
    block = level("resource", "scope_spans", groups, group)
    request = msgspec.defstruct("Request", [("resource_spans", list[block])], rename={"resource_spans": blocks})  # type: ignore[valid-type]
    return Outline(request, block, group, msgspec.json.Decoder(request).decode, msgspec.json.encode)


_PROTOBUF = _protobuf_outline()
_JSON_SPANS = _json_outline("resourceSpans", "scopeSpans", "spans")
_JSON_LOGS = _json_outline("resourceLogs", "scopeLogs", "logRecords")


def pieces_of(data: bytes, is_json: bool, logs: bool = False) -> Iterator[bytes]:
    """Requests that together say what this one does. What cannot be cut comes whole, for its decoder to judge."""
    json_outline = _JSON_LOGS if logs else _JSON_SPANS
    outline = json_outline if is_json else _PROTOBUF
    try:
        request = outline.parse(data) if len(data) > WHOLE_BYTES else None
    except (DecodeError, ValueError, RecursionError):
        request = None
    count = sum(len(group.spans) for block in request.resource_spans for group in block.scope_spans) if request else 0
    if len(data) > count * HUGE_BYTES or not count:  # to cut out huge spans takes too long, and gains nothing
        yield data
        return
    blocks, size = [], 0
    for block, block_size in _small_blocks(request, outline):
        blocks.append(block)
        size += block_size
        if size >= PIECE_BYTES:
            yield outline.encode(outline.request(resource_spans=blocks))
            blocks, size = [], 0
    yield outline.encode(outline.request(resource_spans=blocks))


def _small_blocks(request: Any, outline: Outline) -> Iterator[tuple[Any, int]]:
    for block in request.resource_spans:
        resource = block.resource
        for group in block.scope_spans:
            scope, items, size = group.scope, [], 0
            for left, item in enumerate(group.spans, 1 - len(group.spans)):
                items.append(item)
                size += len(item)
                # A large resource is repeated no more often than it pays for.
                if size >= max(PIECE_BYTES, len(resource) + len(scope)) or not left:
                    groups = [outline.group(scope=scope, spans=items)]
                    yield outline.block(resource=resource, scope_spans=groups), size + len(resource) + len(scope)
                    items, size = [], 0
