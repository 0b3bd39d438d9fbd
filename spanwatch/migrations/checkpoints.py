"""Items of a checkpoint, as earlier releases saved them."""

import msgspec
from msgspec import Raw

_decode_run = msgspec.msgpack.Decoder(tuple[Raw, tuple[list[Raw], Raw]]).decode  # facts, ledger and detectors
_decode_links = msgspec.msgpack.Decoder(dict[str, Raw]).decode
_encode = msgspec.msgpack.Encoder().encode

_EMPTY_LEDGER = msgspec.msgpack.decode(_encode([{}, [], [], [], None, None]), type=list[Raw])
_LINKS, _STATED, _INFERRED = 0, 1, 4  # the fields of a ledger that an addition has


def with_addition(run: bytes | None, addition: bytes | None) -> bytes | None:
    """0.2.0's embedded server saved a long run once whole, and then only what it had gained."""
    if not (run and addition):  # the run went with an old segment, so the sweep wrote it whole later
        return None
    (_, (ledger, _)), (facts, (later, detectors)) = _decode_run(run), _decode_run(addition)
    ledger, later = (fields + _EMPTY_LEDGER[len(fields) :] for fields in (ledger, later))
    links = _decode_links(ledger[_LINKS]) | _decode_links(later[_LINKS])
    ledger[_LINKS], ledger[_STATED], ledger[_INFERRED] = Raw(_encode(links)), later[_STATED], later[_INFERRED]
    return _encode((facts, (ledger, detectors)))


def newest_observations(saved: bytes) -> dict[int, tuple[int, set[int]]]:
    """0.1.0 saved a count in place of their identities, so its newest record is taken to have come whole."""
    newest = msgspec.msgpack.decode(saved, type=dict[int, tuple[int, set[int] | int]])
    return {source: (at + 1, set()) if isinstance(ids, int) else (at, ids) for source, (at, ids) in newest.items()}
