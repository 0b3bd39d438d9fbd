"""Loads the language tables, when a text first needs them."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from spanwatch.spans.languages.notation import WORD, Index, Phrase

LATIN = ("en", "es", "pt", "fr", "de")
OTHERS = ("zh", "ja", "ko", "ru")

_ASCII_WORDS = bytes(byte if chr(byte).isalnum() and byte < 128 else 32 for byte in range(256)).lower()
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
        self._spelling = _Spelling({ord(pair[1]): pair[0] for pair in self.listed("same_letters")})

    def words(self, text: str) -> list[str]:
        return ascii_words(text.encode()) if text.isascii() else _find_words(self.spell(text))

    def spell(self, text: str) -> str:
        return text.lower() if text.isascii() else text.translate(self._spelling)

    def listed(self, name: str) -> list[str]:
        """The plain words that the tables list under a name."""
        return [word for table in self._tables for word in table.get(name, "").split()]

    def keys(self, name: str) -> list[str]:
        """Those words in each of their spellings, for text that is searched as it is."""
        return self._respelled(self.listed(name))

    def counters(self) -> list[str]:
        return self._respelled([counter for table in self._tables for counter in table.get("counters", ())])

    def _respelled(self, words: list[str]) -> list[str]:
        other = {ord(pair[0]): pair[1] for pair in self.listed("same_letters")}
        return list(dict.fromkeys(form for word in words for form in (word, self.spell(word), word.translate(other))))

    @cached_property
    def roles(self) -> dict[str, str]:
        """The part that a field of each name plays in an envelope."""
        listed = (pair for table in self._tables for pair in table.get("fields", {}).items())
        return {self.spell(name): role for role, names in listed for name in names.split()}

    @cached_property
    def openings(self) -> Index:
        return self._index("lead_ins", "fine", "errors", "failed", "refused", "temporary", "missing", "empty")

    @cached_property
    def remarks(self) -> Index:
        return self._index("cut", "cut_marks", "still_running")

    @cached_property
    def waits(self) -> Index:
        return self._index("waiting", "still_running")

    @cached_property
    def reasons(self) -> Index:
        hints = ("refused_hints", "temporary_hints", "missing_hints")
        return self._index("refused", "temporary", "missing", "empty", "still_running", *hints)

    @cached_property
    def asides(self) -> Index:
        return self._index("none", "however", "success", "trouble", "repeats")

    def phrases(self, meaning: str) -> Iterator[Phrase]:
        for table in self._tables:
            for notation in table.get(meaning, ()):
                yield Phrase(self.spell(_with_lists(notation, table)), meaning)

    def _index(self, *meanings: str) -> Index:
        return Index(phrase for meaning in meanings for phrase in self.phrases(meaning))


def tables_for(text: str | bytes) -> Tables:
    """Text in ASCII need not meet the tables of other scripts."""
    return _tables(text.isascii())


def ascii_words(text: bytes) -> list[str]:
    return text.translate(_ASCII_WORDS).decode().split()


@cache
def load(language: str) -> dict[str, Any]:
    import tomllib  # here, so that importing the agent library does not pay for it

    return tomllib.loads(Path(__file__).with_name(f"{language}.toml").read_text(encoding="utf-8"))


@cache
def _tables(only_latin: bool) -> Tables:
    return Tables(only_latin)


def _with_lists(notation: str, table: dict[str, Any]) -> str:
    return _NAMED_LIST.sub(lambda name: f"({table['lists'][name[1]]})", notation)
