"""Cuts a large OTLP request of spans or logs into small ones, without decoding those."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from msgspec import Raw

WHOLE_BYTES = 256 * 1024  # a request up to this size is not worth cutting
PIECE_BYTES = 64 * 1024  # one span alone may be larger
HUGE_BYTES = 2 * 2**20  # of one span


class Outline(NamedTuple):
    """A request has blocks, a block has a resource and groups, and a group has a scope and undecoded items."""

    request: Any
    block: Any
    group: Any
    parse: Callable[[bytes], Any]
    encode: Callable[[Any], bytes]


def _protobuf_outline() -> Outline:
    """Spans and logs have the same field numbers."""
    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    file = descriptor_pb2.FileDescriptorProto(name="outline.proto", syntax="proto2")
    request, block, group = (file.message_type.add(name=name) for name in ("Request", "Block", "Group"))
    request.field.add(name="blocks", number=1, label=many, type=field.TYPE_MESSAGE, type_name=".Block")
    block.field.add(name="resource", number=1, label=one, type=field.TYPE_BYTES)
    block.field.add(name="groups", number=2, label=many, type=field.TYPE_MESSAGE, type_name=".Group")
    group.field.add(name="scope", number=1, label=one, type=field.TYPE_BYTES)
    group.field.add(name="items", number=2, label=many, type=field.TYPE_BYTES)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    classes: Any = [message_factory.GetMessageClass(pool.FindMessageTypeByName(m.name)) for m in file.message_type]
    return Outline(classes[0], classes[1], classes[2], classes[0].FromString, classes[0].SerializeToString)


def _json_outline(blocks: str, groups: str, items: str) -> Outline:
    """Takes the names of the three lists. Unusual JSON, such as that in snake case, does not fit it."""

    def level(own: str, name: str, json_name: str, of: Any) -> Any:
        fields = [(own, Raw, Raw(b"null")), (name, list[of], []), ("schemaUrl", str | None, None)]
        return msgspec.defstruct(name, fields, rename={name: json_name}, forbid_unknown_fields=True, gc=False)

    group = level("scope", "items", items, Raw)
    block = level("resource", "groups", groups, group)
    request = msgspec.defstruct("Request", [("blocks", list[block])], rename={"blocks": blocks})  # type: ignore[valid-type]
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
    count = sum(len(group.items) for block in request.blocks for group in block.groups) if request else 0
    if len(data) > count * HUGE_BYTES or not count:  # to cut out huge spans takes too long, and gains nothing
        yield data
        return
    blocks, size = [], 0
    for block, block_size in _small_blocks(request, outline):
        blocks.append(block)
        size += block_size
        if size >= PIECE_BYTES:
            yield outline.encode(outline.request(blocks=blocks))
            blocks, size = [], 0
    yield outline.encode(outline.request(blocks=blocks))


def _small_blocks(request: Any, outline: Outline) -> Iterator[tuple[Any, int]]:
    for block in request.blocks:
        resource = block.resource
        for group in block.groups:
            scope, items, size = group.scope, [], 0
            for left, item in enumerate(group.items, 1 - len(group.items)):
                items.append(item)
                size += len(item)
                # A large resource is repeated no more often than it pays for.
                if size >= max(PIECE_BYTES, len(resource) + len(scope)) or not left:
                    groups = [outline.group(scope=scope, items=items)]
                    yield outline.block(resource=resource, groups=groups), size + len(resource) + len(scope)
                    items, size = [], 0
