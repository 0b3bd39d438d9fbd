"""The phrases that users add for their own tools."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

from spanwatch.content.results.flags import CUT, EMPTY, FAILED, MISSING, PENDING, REFUSED
from spanwatch.content.results.phrases import read_failure

MAX_LENGTH = 200
MAX_PHRASES = 500  # of each kind
_SHORT = 600  # characters; a longer result is a document, and only its ends speak for it
_OPENING, _END = 120, 300
_MOST_SEARCHED = 32_768  # bytes at each end
_LETTER = "0-9a-z\u00df-\u052f"  # of scripts that put spaces between words
_is_letter = re.compile(f"[{_LETTER}]").match

Texts = Sequence[str]


@dataclass(frozen=True, eq=False)
class Phrases:
    """Plain text that shows what a result means. It overrules the built-in phrases.

    >>> Phrases(empty=["the shelf is bare"]).read(b"Sorry, the shelf is bare.", 0) == EMPTY
    True
    """

    empty: Texts = ()  # a result that found nothing
    failed: Texts = ()  # a failure
    refused: Texts = ()  # a failure that other arguments will not cure
    temporary: Texts = ()  # a failure that may be gone at the next try
    waiting: Texts = ()  # a job that is still going
    cut: Texts = ()  # a result that was cut short
    admits: Texts = ()  # in an answer, and not in a result: it says that nothing was found

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, _checked(field.name, getattr(self, field.name)))

    def read(self, text: bytes, flags: int, failed: bool = False) -> int:
        """The flags of a result, given those that the built-in phrases found. `failed` is the span's own word."""
        if len(text) > 2 * _MOST_SEARCHED:
            text = text[:_MOST_SEARCHED] + b"\n" + text[-_MOST_SEARCHED:]
        whole = _folded(text.decode(errors="ignore"))
        ends = whole if len(whole) <= _SHORT else f"{whole[:_END]}\n{whole[-_END:]}"
        failed_already = failed or flags & FAILED
        opening = ends if len(whole) <= _SHORT or failed_already else whole[:_OPENING]
        flags |= CUT if self._has("cut", whole) else 0
        others = flags & ~(EMPTY | PENDING | REFUSED | MISSING)
        if self._has("temporary", opening):
            return others | FAILED | PENDING
        if self._has("refused", opening):
            return others | FAILED | REFUSED
        if self._has("failed", opening):
            return flags if failed_already else others | FAILED | read_failure(text)
        if self._has("waiting", ends):
            return others & ~FAILED | PENDING
        if self._has("empty", opening):
            return others | MISSING if failed else others & ~FAILED | EMPTY
        return flags

    def is_admission(self, answer: str) -> bool:
        """An answer may also pass on the words in which a tool said that it had nothing."""
        if not (self.admits or self.empty):
            return False
        folded = _folded(answer)
        return self._has("admits", folded) or self._has("empty", folded)

    def _has(self, kind: str, text: str) -> bool:
        return kind in self._patterns and self._patterns[kind].search(text) is not None

    @cached_property
    def _patterns(self) -> dict[str, re.Pattern[str]]:
        listed = {field.name: getattr(self, field.name) for field in fields(self)}
        return {kind: re.compile("|".join(map(_pattern, texts))) for kind, texts in listed.items() if texts}


def _checked(kind: str, given: object) -> tuple[str, ...]:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"the phrases for {kind!r} must be a list of texts")
    if len(texts) > MAX_PHRASES:
        raise ValueError(f"there are {len(texts):,} phrases for {kind!r}, and {MAX_PHRASES} is the most")
    for text in texts:
        if not text.strip():
            raise ValueError(f"a phrase for {kind!r} is blank, and would match every result")
        if len(text) > MAX_LENGTH:
            raise ValueError(f"a phrase for {kind!r} is longer than {MAX_LENGTH} characters: {text[:30]!r}...")
    return tuple(texts)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _pattern(phrase: str) -> str:
    """Matches whole words, with any spacing, and not in the name of a JSON field."""
    text = _folded(phrase).strip()
    first, rest = re.escape(text[0]), r"\s*+".join(map(re.escape, re.split(r"\s+", text[1:])))
    # The look-behind comes after the first letter, so that the regex engine can skip to that letter.
    start = f"{first}(?<![{_LETTER}].)" if _is_letter(text[0]) else first
    end = f"(?![{_LETTER}])" if _is_letter(text[-1]) else ""
    return start + rest + end + (r'(?!\w{0,40}+":)' if text[-1].isalnum() else "")


NO_PHRASES = Phrases()
