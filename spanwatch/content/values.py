"""Turns attribute values of any type into the counts, labels and flags of a Step. Nonsense becomes unknown."""

import re
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import msgspec

from spanwatch.protocol.step import Finish

K = TypeVar("K")
V = TypeVar("V")

# An attribute's value. Booleans, arrays and maps are given as JSON text.
Value = str | int | float | None
# A span's attributes as its source holds them: hashable, and turned into a Value by their `Source`.
Attributes = Any

MAX_LABEL = 200
MAX_COUNT = 10**9
MAX_AMOUNT = 1e6  # dollars or seconds, of one span
_MOST_RECENT = 8192

_FINISHES: tuple[tuple[Finish, re.Pattern[str]], ...] = (
    ("length", re.compile(r"length|max.?(output.?|completion.?|new.?)?tokens|token.?limit|context.?window|truncat")),
    ("filter", re.compile(r"filter|safety|refusal|recitation|block|prohibited|spii|guardrail|sensitive")),
    ("error", re.compile(r"error|malformed|fail|unexpected|invalid|too.?many|missing|insufficient")),
    ("length", re.compile(r"incomplete")),  # the Responses API's status, where no other cause is given
    ("tool_calls", re.compile(r"tool|function")),
    ("stop", re.compile(r"stop|end.?turn|\bcomplete|eos|finished|done")),
)
# What SDKs and Collectors put in place of content.
_PLACEHOLDER = re.compile(
    r"""["']?(?:[\[<_(*]+ ?(?:redacted|hidden|masked|scrubbed|omitted|filtered|not serializable)[^\]>)]{0,60}[\]>_)*]"""
    r"""|redacted(?:-by-litellm)?|\*{3,})["']?""",
    re.IGNORECASE,
).fullmatch
_PLACEHOLDER_STARTS = frozenset("\"'[<_(*rR")
_WORD = r"[\w.:/<>()\[\]{}#$*-]{1,100}"
_PLAIN_NAME = re.compile(rf"{_WORD}(?: {_WORD}){{0,2}}\Z|[\w.-]{{1,100}}(?=[ :(])")
_decode_json = msgspec.json.Decoder().decode
_encode_json = msgspec.json.Encoder(enc_hook=str).encode


class Event(Protocol):
    @property
    def name(self) -> Any: ...
    @property
    def attributes(self) -> Attributes: ...


class Memo(dict[K, V]):
    """Remembers a function's results, and forgets them all when its keys have grown past a size."""

    __slots__ = ("_compute", "_limit", "_size")

    def __init__(self, compute: Callable[[K], V], limit: int = 4_000_000) -> None:
        self._compute, self._limit, self._size = compute, limit, 0

    def __missing__(self, key: K) -> V:
        value = self._compute(key)
        size = 100 + len(repr(key))
        self._size += size
        if self._size > self._limit:
            self.clear()
            self._size = size
        if size < self._limit:
            self[key] = value
        return value


class Recent(dict[K, V]):
    """What was made of the latest texts, by their hashes, so that no text is kept."""

    def keep(self, key: K, value: V) -> V:
        if len(self) >= _MOST_RECENT:
            self.clear()
        self[key] = value
        return value


def parse(text: object) -> Any:
    """The value that JSON text stands for. Anything else comes back as it is."""
    try:
        return _decode_json(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        return text


def to_json(value: object) -> str:
    return _encode_json(value).decode()


def flat(value: Any) -> Value:
    return to_json(value) if type(value) in (bool, list, dict) else value


def label(value: Value) -> str:
    """One short, printable line."""
    if not isinstance(value, str):
        return "" if value is None else str(value).removesuffix(".0")[:MAX_LABEL]
    text = value[:MAX_LABEL]
    return (text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)).strip()


def is_placeholder(text: str) -> bool:
    return text[:1] in _PLACEHOLDER_STARTS and _PLACEHOLDER(text) is not None


def plain_name(text: str) -> str:
    """A name of up to three words. Of a sentence, a query or a URL, which may be content, only the first word."""
    found = _PLAIN_NAME.match(label(text).replace("://", " ?", 1))
    return found[0] if found else ""


def number(value: object, low: float = 0, high: float = MAX_AMOUNT) -> float | None:
    try:
        result = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return result if low <= result <= high else None


def count(value: object) -> int | None:
    if type(value) is int:
        return value if 0 <= value <= MAX_COUNT else None
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,3}(,\d{3})+\s*", value):
        value = value.replace(",", "")
    result = number(value, high=MAX_COUNT)
    return None if result is None else round(result)


def finish(value: str) -> Finish:
    """A finish reason in any provider's spelling. Of several, the worst."""
    text = value.lower()
    return next((reason for reason, pattern in _FINISHES if pattern.search(text)), "")
