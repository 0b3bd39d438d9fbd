"""What a sample belongs to: its versions, model, tenant and so on. State keeps a short digest in place of each name."""

from functools import lru_cache
from typing import Any

from spanwatch.protocol.refusals import digest

Labels = dict[str, str]  # such as {"model": "gpt-4o"}

_WORDS = {"prompt_version": "prompt version", "agent_version": "version"}
_LONGEST = 80


@lru_cache(4096)
def key_of(dimension: str, value: str) -> int:
    return key_from(digest(dimension, value))


def key_from(digest: str) -> int:
    """It is the start of an erasure's digest, so that the erasure finds it."""
    return int(digest[:8], 16)


def has_key(labels: Labels, keys: set[int]) -> bool:
    return any(key_of(name, value) in keys for name, value in labels.items())


def drop_keys(keys: set[int], *tables: dict[int, Any]) -> bool:
    """Returns whether any was there."""
    return bool([table.pop(key) for table in tables for key in keys & table.keys()])


def named(labels: Labels) -> str:
    """Such as "prompt version p13 and version 2.0"."""
    return " and ".join(f"{_WORDS.get(name, name)} {value[:_LONGEST]}" for name, value in labels.items())
