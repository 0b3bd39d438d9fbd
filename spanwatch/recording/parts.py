"""A recording as it travels and is stored: what each span told, in parts that may come twice and in any order."""

import secrets
from collections.abc import Iterable, Iterator
from sys import getsizeof
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from spanwatch.content.values import MAX_LABEL

VERSION = 1
LONGEST_TEXT = 20_000  # characters
MOST_NOTES = 1000  # of one span
LONGEST_REASON = 400  # characters
LARGEST_PART = 900_000  # bytes, which fits a request's body and a Kafka record
_OVERHEAD = 200  # about the bytes of a note or an excerpt, besides its text

Label = Annotated[str, Meta(max_length=MAX_LABEL)]
TraceId = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
SpanId = Annotated[str, Meta(pattern=r"^([0-9a-f]{16})?\Z")]
# A "gap" has no text. It stands where messages were left out to keep the recording within its size.
Speaker = Literal["system", "user", "model", "call", "result", "gap"]


class Note(Struct, omit_defaults=True, gc=False):
    """One message, as one span told it."""

    role: Speaker
    text: Annotated[str, Meta(max_length=LONGEST_TEXT)] | None = None
    tool: Label = ""
    call_id: Label = ""
    place: int | None = None  # in the prompt; None for a model's output, and for what a tool's span told
    earlier: bool = False  # it stands before the prompt's last reply, or is that reply
    failed: bool = False
    cut: bool = False
    same_as: int | None = None  # only in JSON, in place of a text that came before: which of the texts it was


class Excerpt(Struct, omit_defaults=True, gc=False):
    """What one span told that was new."""

    kind: Literal["model", "tool"]
    span_id: SpanId
    start: float
    end: float
    notes: Annotated[list[Note], Meta(max_length=MOST_NOTES)]
    parent_id: SpanId = ""
    source: Label = ""
    actor: Label = ""
    truncated: bool = False
    after_gap: bool = False  # excerpts before it were left out

    def size(self) -> int:
        """About the bytes of memory that it takes."""
        return _OVERHEAD + sum(_OVERHEAD + getsizeof(note.text) for note in self.notes)


class RecordingPart(Struct):
    trace_id: TraceId
    run_id: SpanId
    agent: Label
    excerpts: list[Excerpt]
    dimensions: Annotated[dict[Label, Label], Meta(max_length=100)] = {}  # for erasure
    time: float = 0.0  # when the server took it
    version: int = VERSION
    judge_reason: Annotated[str, Meta(max_length=LONGEST_REASON)] = ""  # it may quote the run, so it is content too


def judge_reason(parts: Iterable[RecordingPart]) -> str:
    return next((part.judge_reason for part in parts if part.judge_reason), "")


def key_of_part(trace_id: str) -> bytes:
    """For Kafka. Each part has its own, so that compaction takes none before its tombstone."""
    return f"{trace_id}/{secrets.token_hex(8)}".encode()


_decode = msgspec.json.Decoder(RecordingPart).decode


def encode_part(part: RecordingPart) -> bytes:
    """JSON in which each text stands once."""
    numbers: dict[str, int] = {}

    def once(note: Note) -> Note:
        if note.text in numbers:
            return replace(note, text=None, same_as=numbers[note.text])
        if note.text is not None:
            numbers[note.text] = len(numbers)
        return note

    excerpts = [replace(excerpt, notes=list(map(once, excerpt.notes))) for excerpt in part.excerpts]
    return msgspec.json.encode(replace(part, excerpts=excerpts))


def decode_part(data: bytes) -> RecordingPart:
    """Raises ValueError, whose message holds none of the content."""
    try:
        part = _decode(data)
    except (ValueError, RecursionError):
        raise ValueError("not a part of a recording") from None
    if part.version != VERSION:
        raise ValueError(f"a recording has format {part.version}, and this spanwatch reads format {VERSION}")
    texts: list[str] = []
    for note in (note for excerpt in part.excerpts for note in excerpt.notes):
        if note.text is not None:
            texts.append(note.text)
        elif note.same_as is not None:
            if not 0 <= note.same_as < len(texts):
                raise ValueError("a part of a recording refers to a text that it does not hold")
            note.text, note.same_as = texts[note.same_as], None
    return part


def encode_in_pieces(part: RecordingPart) -> Iterator[bytes]:
    """As several parts, if one would be over LARGEST_PART."""
    data, excerpts = encode_part(part), part.excerpts
    if len(data) <= LARGEST_PART:
        yield data
    elif len(excerpts) > 1:
        for half in (excerpts[: len(excerpts) // 2], excerpts[len(excerpts) // 2 :]):
            yield from encode_in_pieces(replace(part, excerpts=half))
    else:
        [only] = excerpts
        shorter = replace(only, notes=only.notes[len(only.notes) // 2 :], after_gap=True)
        yield from encode_in_pieces(replace(part, excerpts=[shorter]))


class Reel:
    """Excerpts within a size: the first ones up to `opening_bytes`, and then the latest."""

    def __init__(self, opening_bytes: int, most_bytes: int, excerpts: Iterable[Excerpt] = ()) -> None:
        self.excerpts: list[Excerpt] = []
        self.size = 0
        self._opening_bytes, self._most_bytes = opening_bytes, most_bytes
        self._opening = 0  # the number of excerpts that always stay
        for excerpt in excerpts:
            self.add(excerpt)

    def add(self, excerpt: Excerpt) -> None:
        excerpts = self.excerpts
        self.size += excerpt.size()
        if self._opening == len(excerpts) and (self.size <= self._opening_bytes or not excerpts):
            self._opening += 1
        excerpts.append(excerpt)
        while self.size > self._most_bytes and len(excerpts) > self._opening + 1:
            self.size -= excerpts.pop(self._opening).size()
            excerpts[self._opening].after_gap = True
