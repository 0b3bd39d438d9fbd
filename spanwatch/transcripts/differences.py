"""Compares two texts word by word. In Chinese and Japanese, each character counts as a word."""

import re
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate, takewhile
from operator import eq

_WORD = r"[^\W\u3040-\u30ff\u3400-\u9fff]++|\w"
_words = re.compile(_WORD).findall
_tokens = re.compile(rf"{_WORD}|\W").findall
_SAMPLE = 2000  # characters by which likeness is judged
_ALIKE = 0.5  # the share of their words that two texts have in common
_MOST_ALIGNED = 200  # tokens: aligning takes quadratic time
_MOST_STRETCHES = 50

Stretch = tuple[int, int]


class ComparedText:
    """A text, in the forms in which it is compared. Each is made when it is first needed."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def words(self) -> set[str]:
        return set(_words(self.text[:_SAMPLE]))

    @cached_property
    def tokens(self) -> list[str]:
        return _tokens(self.text)

    def is_like(self, other: "ComparedText") -> bool:
        return len(self.words & other.words) >= _ALIKE * len(self.words | other.words)

    def differences_from(self, other: "ComparedText") -> list[Stretch]:
        """Where this text departs from the other, as offsets of characters. An empty stretch is an omission.

        >>> ComparedText("page 3 of 9").differences_from(ComparedText("page 1 of 9"))
        [(5, 6)]
        """
        if self.text == other.text:
            return []
        offsets = [0, *accumulate(map(len, self.tokens))]
        found: list[Stretch] = []
        for first, last in _changed(self.tokens, other.tokens):
            if found and (offsets[first] <= found[-1][1] or len(found) == _MOST_STRETCHES):
                found[-1] = found[-1][0], offsets[last]
            else:
                found.append((offsets[first], offsets[last]))
        return found


def _changed(own: list[str], other: list[str]) -> list[Stretch]:
    """The ranges of `own` tokens that changed."""
    if len(own) == len(other):
        return [(at, at + 1) for at, (one, two) in enumerate(zip(own, other, strict=True)) if one != two]
    head = _shared_start(own, other)
    tail = _shared_start(own[head:][::-1], other[head:][::-1])
    middle, other_middle = own[head : len(own) - tail], other[head : len(other) - tail]
    ranges = [(0, len(middle))]
    if max(len(middle), len(other_middle)) <= _MOST_ALIGNED:
        edits = SequenceMatcher(None, other_middle, middle, autojunk=False).get_opcodes()
        ranges = [(first, last) for edit, _, _, first, last in edits if edit != "equal"]
    return [(head + first, head + last) for first, last in ranges]


def _shared_start(one: list[str], other: list[str]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))
