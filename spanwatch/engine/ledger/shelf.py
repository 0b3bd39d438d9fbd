"""A ledger's spans as bytes. Most steps simply follow those before them, and are added without opening it."""

from math import inf

import msgspec
from cramjam import snappy
from msgspec import Raw, Struct

from spanwatch.engine.ledger.merge import CALL_KINDS, Entry, Pricer
from spanwatch.protocol.step import Step

# A call's entry; the parent of a span that only links the tree; or None for any other span.
Link = Entry | str | None

PAGE_BYTES = 600  # about four calls, which have much in common

_encode = msgspec.msgpack.Encoder().encode
_decode_page = msgspec.msgpack.Decoder(list[dict[str, Link]]).decode


class Shelf(Struct, gc=False):
    price: Pricer
    count: int = 0
    pages: tuple[bytes, ...] = ()  # compressed, and saved as they are
    loose: tuple[bytes, ...] = ()  # encoded links that have yet to fill a page
    span_ids: str = ""
    awaited: str = ""  # the ids of ancestors that have not come
    last_end: float = -inf  # of a call
    has_doubts: bool = False

    def add(self, links: dict[str, Link]) -> None:
        self.count += len(links)
        self.loose += (_encode(links),)
        if sum(map(len, self.loose)) >= PAGE_BYTES:
            self.pages, self.loose = tuple(self.all_pages()), ()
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

    def all_pages(self) -> list[bytes]:
        if not self.loose:
            return list(self.pages)
        return [*self.pages, bytes(snappy.compress_raw(_encode(list(map(Raw, self.loose)))))]


def links_on(pages: list[bytes]) -> dict[str, Link]:
    links: dict[str, Link] = {}
    for page in pages:
        for some in _decode_page(bytes(snappy.decompress_raw(page))):
            links |= some
    return links
