"""Loads the language tables, when a text first needs them."""

import re
import tomllib  # not on first use: a fork during an import on the sender's thread would hang the child's sender
import unicodedata
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from spanwatch.content.languages.notation import WORD, Index, Phrase

LATIN = ("en", "es", "pt", "fr", "de")
OTHERS = ("zh", "ja", "ko", "ru")
FAILURES = frozenset(["errors", "failed", "refused", "temporary", "missing"])
VERDICTS = FAILURES | {"empty"}

_ASCII_WORDS = bytes(byte if chr(byte).isalnum() and byte < 128 else 32 for byte in range(256)).lower()
_ASCII_CLAUSES = bytes(ord(".") if byte in b".,;:!?\n" else _ASCII_WORDS[byte] for byte in range(256))
# In UTF-8, accented and Cyrillic letters start with 0xC3 to 0xDF, symbols with 0xC2 or 0xE2, and emoji with 0xF0.
_NO_OTHER_LETTER = bytes([*range(0xC3), 0xE2, 0xF0])
_ACCENTS = re.compile("[\u0300-\u036f]")
_NAMED_LIST = re.compile(r"\{(\w+)\}")
_find_words = re.compile(WORD).findall


class _Spelling(dict[int, str]):
    """For `str.translate`: each character in lower case, in its ordinary width and without its accent."""

    def __missing__(self, code: int) -> str:
        plain = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", chr(code)))).casefold()
        if code <= 0xFFFF:  # bounds the table
            self[code] = plain
        return plain


class Tables:
    """The tables of some languages, as one."""

    def __init__(self, only_latin: bool) -> None:
        self.only_latin = only_latin
        self._tables = [load(language) for language in (LATIN if only_latin else LATIN + OTHERS)]
        self._phrases: dict[str, list[Phrase]] = {}
        self._indexes: dict[tuple[str, ...], Index] = {}
        self._keys: dict[str, tuple[str, ...]] = {}
        self._values: dict[str, dict[str, float]] = {}
        pairs = self.listed("same_letters")
        self._spelling = _Spelling({ord(pair[1]): pair[0] for pair in pairs})
        self._other_letters = [{ord(pair[0]): pair[1] for pair in order} for order in (pairs, pairs[::-1])]

    def words(self, text: str) -> list[str]:
        encoded = text.encode(errors="replace")
        return ascii_words(encoded) if has_ascii_letters(encoded) else _find_words(self.spell(text))

    def spellings(self, word: str) -> list[str]:
        """The word as given, as `words` spells it, and in the other letters that its language has."""
        spelled = self.spell(word)
        others = {spelled.translate(letters) for letters in self._other_letters}
        return list(dict.fromkeys([word, spelled, *sorted(others)]))

    def spell(self, text: str) -> str:
        return text.lower() if text.isascii() else text.translate(self._spelling)

    def listed(self, name: str) -> list[str]:
        """The plain words that the tables list under a name."""
        return [word for table in self._tables for word in table.get(name, "").split()]

    def keys(self, name: str) -> tuple[str, ...]:
        """Those words in each of their spellings, for text that is searched as it is."""
        if name not in self._keys:
            self._keys[name] = tuple(self._respelled(self.listed(name)))
        return self._keys[name]

    def valued(self, name: str) -> dict[str, float]:
        """The words that the tables list with a number each, as in "dozen=12"."""
        if name not in self._values:
            pairs = (entry.split("=") for entry in self.listed(name))
            self._values[name] = {word: float(value) for word, value in pairs}
        return self._values[name]

    def counters(self) -> list[str]:
        return self._respelled([counter for table in self._tables for counter in table.get("counters", ())])

    def _respelled(self, words: list[str]) -> list[str]:
        return list(dict.fromkeys(form for word in words for form in self.spellings(word)))

    @cached_property
    def roles(self) -> dict[str, str]:
        """The part that a field of each name plays in an envelope."""
        listed = (pair for table in self._tables for pair in table.get("fields", {}).items())
        return {self.spell(name): role for role, names in listed for name in names.split()}

    @cached_property
    def openings(self) -> Index:
        return self.index("lead_ins", "fine", *VERDICTS)

    @cached_property
    def remarks(self) -> Index:
        return self.index("cut", "cut_marks", "still_running")

    @cached_property
    def waits(self) -> Index:
        return self.index("waiting", "still_running", "try_later")

    @cached_property
    def reasons(self) -> Index:
        hints = ("refused_hints", "temporary_hints", "missing_hints")
        return self.index("refused", "temporary", "missing", "still_running", "try_later", *hints)

    @cached_property
    def asides(self) -> Index:
        return self.index("none", "however", "success", "trouble")

    @cached_property
    def errors(self) -> Index:
        return self.index("errors")

    @cached_property
    def warnings(self) -> Index:
        return self.index("repeats")

    def phrases(self, meaning: str) -> list[Phrase]:
        if meaning not in self._phrases:
            common = frozenset(self.listed("common"))
            notations = [_with_lists(notation, table) for table in self._tables for notation in table.get(meaning, ())]
            self._phrases[meaning] = [Phrase(self.spell(notation), meaning, common) for notation in notations]
        return self._phrases[meaning]

    def index(self, *meanings: str) -> Index:
        if meanings not in self._indexes:
            self._indexes[meanings] = Index(phrase for meaning in meanings for phrase in self.phrases(meaning))
        return self._indexes[meanings]


def tables_for(text: str | bytes) -> Tables:
    """Text in ASCII need not meet the tables of other scripts."""
    if text.isascii() or has_ascii_letters(text.encode(errors="replace") if isinstance(text, str) else text):
        return latin_tables()
    return all_tables()


def has_ascii_letters(text: bytes) -> bool:
    """All its letters are ASCII, whatever arrows, quotation marks and emoji stand between them."""
    return text.isascii() or not text.translate(None, _NO_OTHER_LETTER)


@cache
def latin_tables() -> Tables:
    return Tables(only_latin=True)


@cache
def all_tables() -> Tables:
    return Tables(only_latin=False)


def ascii_words(text: bytes) -> list[str]:
    return text.translate(_ASCII_WORDS).decode().split()


def ascii_clauses(text: bytes) -> Iterator[list[str]]:
    """
    >>> list(ascii_clauses(b"Sorry, I can't"))
    [['sorry'], ['i', 'can', 't']]
    """
    return map(str.split, text.translate(_ASCII_CLAUSES).decode().split("."))


@cache
def load(language: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"{language}.toml").read_text(encoding="utf-8"))


def _with_lists(notation: str, table: dict[str, Any]) -> str:
    return _NAMED_LIST.sub(lambda name: f"({table['lists'][name[1]]})", notation)
