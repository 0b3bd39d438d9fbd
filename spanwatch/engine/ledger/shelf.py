"""A ledger's spans as bytes. Most steps simply follow those before them, and are added without opening it."""

from math import inf

import msgspec
from cramjam import snappy
from msgspec import Raw, Struct

from spanwatch.engine.ledger.merge import CALL_KINDS, Entry, Pricer
from spanwatch.spans.step import Step

# A call's entry; the parent of a span that only links the tree; or None for any other span.
Link = Entry | str | None

PAGE_BYTES = 600  # about four calls, which have much in common

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(dict[str, Link]).decode
_MAP_32 = b"\xdf"  # MessagePack's tag for a map whose length follows in four bytes
_SMALL_MAP = 15


class Shelf(Struct, gc=False):
    price: Pricer
    count: int = 0
    # The ids and links, as a map without its header: compressed pages, and what has yet to fill one.
    pages: tuple[bytes, ...] = ()
    rest: bytes = b""
    span_ids: str = ""
    awaited: str = ""  # the ids of ancestors that have not come
    last_end: float = -inf  # of a call
    has_doubts: bool = False

    def add(self, links: dict[str, Link]) -> None:
        self.count += len(links)
        self.rest += _pairs(links)
        if len(self.rest) >= PAGE_BYTES:
            self.pages, self.rest = (*self.pages, bytes(snappy.compress_raw(self.rest))), b""
        self.span_ids = " ".join([self.span_ids, *links])

    def concerns(self, step: Step) -> bool:
        """Whether the step may repeat one of these spans, be nested with one, or tell of the same call."""
        if step.span_id in self.span_ids:
            return True
        is_call = step.kind in CALL_KINDS
        if not is_call and step.kind != "other":
            return False  # calls are never matched through such a span
        overlaps = is_call and step.start < self.last_end
        return overlaps or step.span_id in self.awaited or step.parent_id in self.span_ids

    def encoded(self, later: dict[str, Link]) -> Raw:
        """Its links and some later ones, as one map."""
        header = _MAP_32 + (self.count + len(later)).to_bytes(4)
        pages = [bytes(snappy.decompress_raw(page)) for page in self.pages]
        return Raw(b"".join([header, *pages, self.rest, _pairs(later)]))

    def links(self) -> dict[str, Link]:
        return _decode(self.encoded({}))


def _pairs(links: dict[str, Link]) -> bytes:
    header_bytes = 1 if len(links) <= _SMALL_MAP else 3  # a window is far too small to need five
    return _encode(links)[header_bytes:]
