"""Turns a recorded text into HTML, with some stretches of it marked. All else in it stays text."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import msgspec
from markupsafe import Markup, escape

from spanwatch.common.terminal import plain

# These stand for a mark's two tags while the text is laid out. The text's own control characters are spelled out first.
_OPEN, _CLOSE = "\x02", "\x03"
_TAG = re.compile(f"[{_OPEN}{_CLOSE}]")
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_JSON_TOKENS = re.compile(r'("(?:[^"\\]|\\.)*+")|([\[\]{},:])\s*+|([^"\[\]{},:]++)', re.DOTALL).findall
_ESCAPE = re.compile(r'\\["\\/nrt]')
_CONTEXT = 60  # characters that stay on each side of a mark, when the rest is left out
_FAR_FROM_MARKS = re.compile(
    rf"(\A|{_CLOSE}[^{_OPEN}]{{{_CONTEXT}}})[^{_OPEN}]{{40,}}([^{_OPEN}]{{{_CONTEXT}}}{_OPEN}|\Z)"
)


class Mark(NamedTuple):
    start: int
    end: int
    opening: Markup
    closing: Markup


Stretch = TypeVar("Stretch", Mark, tuple[int, int])


def marked(text: str, marks: Iterable[Mark] = (), brief: bool = False) -> Markup:
    """With `brief`, what is far from all of them is left out."""
    pieces, tags, at = [], [], 0
    for mark in apart(marks):
        pieces += [_legible(text[at : mark.start]), _OPEN, _legible(text[mark.start : mark.end]), _CLOSE]
        tags += [mark.opening, mark.closing]
        at = mark.end
    shown = "".join([*pieces, _legible(text[at:])])
    if _is_json(text):
        shown = "".join(_laid_out(shown))
    if brief and tags:
        shown = _FAR_FROM_MARKS.sub(r"\1 … \2", shown)
    remaining = iter(tags)
    return Markup(_TAG.sub(lambda _: next(remaining), escape(shown.strip())))


def apart(stretches: Iterable[Stretch]) -> list[Stretch]:
    """In order. Of those that overlap, the one given first stays."""
    kept: list[Stretch] = []
    for stretch in stretches:
        if all(stretch[1] <= other[0] or other[1] <= stretch[0] for other in kept):
            kept.append(stretch)
    return sorted(kept)


def _legible(text: str) -> str:
    """Line breaks, wide spaces and the joiners of emoji stay. What could hide or reorder text is spelled out."""
    return _NOT_TEXT.sub(lambda found: plain(found[0]), text)


def _is_json(text: str) -> bool:
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict | list) and bool(value)


def _laid_out(text: str) -> Iterator[str]:
    """JSON without its outer brackets and its quotes, with a line for each field and for each record in a list."""
    depth, before = 0, ""
    for string, sign, bare in _JSON_TOKENS(text):
        if sign in ("]", "}"):
            depth -= 1
        if string:
            yield _ESCAPE.sub(lambda found: json.loads(f'"{found[0]}"'), string[1:-1]) or '""'
        elif sign in (",", ":"):
            yield "\n" if (sign, depth) == (",", 1) else f"{sign} "
        elif sign == "{" and depth == 2 and before != ":":
            yield "\n  {"
        elif depth:
            yield sign or bare
        else:
            yield bare
        if sign in ("[", "{"):
            depth += 1
        before = sign or before
