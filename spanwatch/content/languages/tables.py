"""Loads the language tables, when a text first needs them."""

# ruff: noqa: B019 (there are two Tables, which are never freed)
import re
import tomllib  # not on first use: a fork during an import on the sender's thread would hang the child's sender
import unicodedata
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from spanwatch.content.languages.notation import BREAK, WORD, Index, Phrase

LATIN = ("en", "es", "pt", "fr", "de")
OTHERS = ("zh", "ja", "ko", "ru")
FAILURES = frozenset(["errors", "failed", "refused", "temporary", "missing"])
# The lists that are tried together.
VERDICTS = (*sorted(FAILURES), "empty")
REMARKS = ("cut", "cut_marks", "still_running")
WAITS = ("waiting", "still_running", "try_later")

ASCII_WORDS = bytes(byte if bytes([byte]).isalnum() or chr(byte) == BREAK else 32 for byte in range(256)).lower()
# In UTF-8, accented and Cyrillic letters start with 0xC3 to 0xDF, symbols with 0xC2 or 0xE2, and emoji with 0xF0.
_NO_OTHER_LETTER = bytes([*range(0xC3), 0xE2, 0xF0])
_ACCENTS = re.compile("[\u0300-\u036f]")
_NAMED_LIST = re.compile(r"\{(\w+)\}")
_find_words = re.compile(f"{WORD}|{BREAK}").findall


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
        pairs = self.listed("same_letters")
        self._spelling = _Spelling({ord(pair[1]): pair[0] for pair in pairs})
        self._other_letters = [{ord(pair[0]): pair[1] for pair in order} for order in (pairs, pairs[::-1])]

    def words(self, text: str) -> list[str]:
        encoded = text.encode(errors="replace")
        return ascii_words(encoded) if self.only_latin or has_ascii_letters(encoded) else _find_words(self.spell(text))

    def spellings(self, word: str) -> list[str]:
        """The word as given, as `words` spells it, and in the other letters that its language has."""
        spelled = self.spell(word)
        others = {spelled.translate(letters) for letters in self._other_letters}
        return list(dict.fromkeys([word, spelled, *sorted(others)]))

    def spell(self, text: str) -> str:
        return text.lower() if text.isascii() else text.translate(self._spelling)

    def listed(self, name: str) -> list[str]:
        """The plain entries under a name, which are a list or the words of a text."""
        entries = (table.get(name, ()) for table in self._tables)
        return [one for entry in entries for one in (entry.split() if isinstance(entry, str) else entry)]

    @cache
    def keys(self, name: str) -> tuple[str, ...]:
        """Those words in each of their spellings, for text that is searched as it is."""
        return tuple(dict.fromkeys(form for word in self.listed(name) for form in self.spellings(word)))

    @cache
    def valued(self, name: str) -> dict[str, float]:
        """The words that the tables list with a number each, as in "dozen=12"."""
        pairs = (entry.split("=") for entry in self.listed(name))
        return {word: float(value) for word, value in pairs}

    @cached_property
    def roles(self) -> dict[str, str]:
        """The part that a field of each name plays in an envelope."""
        listed = (pair for table in self._tables for pair in table.get("fields", {}).items())
        return {self.spell(name): role for role, names in listed for name in names.split()}

    @cache
    def phrases(self, meaning: str) -> list[Phrase]:
        common = frozenset(self.listed("common"))
        notations = [_with_lists(notation, table) for table in self._tables for notation in table.get(meaning, ())]
        return [Phrase(self.spell(notation), meaning, common) for notation in notations]

    @cache
    def index(self, *meanings: str) -> Index:
        return Index(phrase for meaning in meanings for phrase in self.phrases(meaning))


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
    return text.translate(ASCII_WORDS).decode().split()


@cache
def load(language: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"{language}.toml").read_text(encoding="utf-8"))


def _with_lists(notation: str, table: dict[str, Any]) -> str:
    return _NAMED_LIST.sub(lambda name: f"({table['lists'][name[1]]})", notation)
