"""A span as its source holds it, and what is known beforehand of all spans that look like it."""

import re
from collections.abc import Callable, Sequence
from typing import Any, cast

from msgspec import Struct

from spanwatch.content.values import Attributes, Event, Memo, Value, count, label
from spanwatch.protocol.step import Step
from spanwatch.spans.messages.exchanges import Exchanges
from spanwatch.spans.vocabulary import Plan

_SPAN_ID = re.compile(r"[0-9a-f]{16}").fullmatch
_OPEN_RUNS = 16_000_000  # room in a Memo for a value of each of 100,000 open runs

# Adds some of a span's attributes to its Step.
Filler = Callable[[Step, "Span"], None]


class Source:
    """One way to hold attributes' values. `undecoded` may leave text in UTF-8, which spares decoding a long prompt."""

    def __init__(self, decode: Callable[[Any], Value], undecoded: Callable[[Any], Any] | None = None) -> None:
        self.decode = decode
        self.undecoded: Callable[[Any], Any] = undecoded or decode
        self.counts: Memo[Any, int | None] = Memo(lambda raw: count(decode(raw)))
        self.labels: Memo[Any, str] = Memo(lambda raw: label(decode(raw)), _OPEN_RUNS)
        self.run_ids: Memo[Any, str] = Memo(lambda raw: _run_id(label(decode(raw)).lower()), _OPEN_RUNS)


def _run_id(text: str) -> str:
    return text if _SPAN_ID(text) else ""


DECODED = Source(lambda value: value)


class Shape(Struct):
    """What all spans share that have one scope, name, set of attribute names and set of labels."""

    plan: Plan
    template: Step
    keys: dict[str, str]  # the best attribute for each fact of a Mapping, or ""
    exchanges: Exchanges
    fillers: list[Filler] = []


class Span(Struct, gc=False):
    source: Source
    scope: str
    name: str | bytes
    attributes: Attributes
    events: Sequence[Event] | None = None
    error: str | None = None  # the status message, if the span failed
    root: bool = False
    dropped: int = 0  # attributes that its SDK left out
    # The reader sets these.
    names: str = ""  # of its attributes, with a NUL between them
    shape: Shape = cast(Shape, None)

    def value(self, key: str) -> Value:
        return self.source.decode(self.attributes[key]) if key in self.attributes else None

    def text(self, key: str) -> str:
        value = self.value(key)
        return value if isinstance(value, str) else ""

    def fact(self, name: str) -> Value:
        key = self.shape.keys[name]
        return self.source.decode(self.attributes[key]) if key else None

    def count(self, fact: str) -> int | None:
        key = self.shape.keys[fact]
        return self.source.counts[self.attributes[key]] if key else None
