"""The patterns that pick names, in settings and in dialects."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")

# A size or a tag, as in "qwen3-32b" and "mistral:latest".
has_open_weights = re.compile(r"[-_:x]\d+(\.\d+)?b\b|:latest$|gguf", re.IGNORECASE).search


def fits(name: str, pattern: str) -> bool:
    """Only `*` and `?` are special, because names may hold brackets."""
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def has_wildcard(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


def fits_any(name: str, patterns: Collection[str]) -> bool:
    return bool(patterns) and (name in patterns or any(fits(name, pattern) for pattern in _wild(frozenset(patterns))))


def entry_for(name: str, table: Mapping[str, T]) -> T | None:
    """An exact name wins over a pattern, and a longer pattern over a shorter one."""
    if name in table or not table:
        return table.get(name)
    return next((table[pattern] for pattern in _wild(frozenset(table)) if fits(name, pattern)), None)


@lru_cache(64)
def _wild(patterns: frozenset[str]) -> list[str]:
    """The longest first. A list of a thousand exact names then costs nothing at each step."""
    return sorted(filter(has_wildcard, patterns), key=lambda pattern: (-len(pattern), pattern))
