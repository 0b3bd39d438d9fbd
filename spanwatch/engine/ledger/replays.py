"""Recognises the spans that a durable workflow writes again, under new span ids, when it replays its history."""

import struct

from msgspec import Struct, msgpack
from xxhash import xxh3_64_digest

from spanwatch.engine.ledger.merge import UNIQUE_ID, Entry

CALLS = 4096  # the first of a run, since a replay starts from the beginning
REAL_SECONDS = 0.25  # a replay only reads a result back, so a tool that takes this long has run

_TIMES = struct.Struct("<dd")
_KEY_BYTES = 8
_encode = msgpack.Encoder().encode


class Replays(Struct, array_like=True, gc=False):
    """Some servers give every tool call one id, so a tool is taken for replayed only in a run where a model was."""

    seen: bytearray = bytearray()  # each call's key and times: a dict would double the memory of an open run
    found: bool = False

    def is_replay(self, entry: Entry) -> bool:
        """Whether a span with this one's id and figures came at another time. Remembers it otherwise."""
        if len(entry.call_id) < UNIQUE_ID and entry.kind != "tool":
            return False
        figures = entry.input_tokens, entry.output_tokens, entry.position, entry.fingerprint, entry.failed, entry.paused
        key = xxh3_64_digest(_encode((entry.source, entry.name, entry.call_id, figures)))
        place = self.seen.find(key)
        if place < 0:
            if len(self.seen) < CALLS * (_KEY_BYTES + _TIMES.size):
                self.seen += key + _TIMES.pack(entry.start, entry.end)
            return False
        start, end = _TIMES.unpack_from(self.seen, place + _KEY_BYTES)
        if start <= entry.end and entry.start <= end:
            return False  # the same span, or one around it, which the ledger merges with it
        if entry.kind != "tool":
            self.found = True
        elif self.found and entry.end - entry.start >= REAL_SECONDS:
            if end - start >= REAL_SECONDS:
                return False
            _TIMES.pack_into(self.seen, place + _KEY_BYTES, entry.start, entry.end)  # its replay came first
        return self.found
