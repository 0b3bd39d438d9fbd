"""The settings of the hook and of the gateway plug-in, which have no code of the user's to call `connect()`."""

import json
import os
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import msgspec

from spanwatch.agent.transport.record_options import RecordOptions
from spanwatch.content.values import label

if TYPE_CHECKING:
    from spanwatch.content.results.own_phrases import Phrases

_SWITCH = {"true": True, "1": True, "false": False, "0": False, "": False}


def service(default: str) -> str:
    return label(os.environ.get("SPANWATCH_SERVICE")) or default


def switch(name: str) -> bool:
    given = os.environ.get(name, "").strip().lower()
    if given not in _SWITCH:
        raise ValueError(f"{name} is true or false, not {given!r}")
    return _SWITCH[given]


def record_options() -> RecordOptions | None:
    """A mistake here raises, because to record with less masking than was asked for would be a leak."""
    if not switch("SPANWATCH_RECORD"):
        return None
    try:
        patterns = msgspec.json.decode(os.environ.get("SPANWATCH_MASK_PATTERNS") or "[]", type=list[str])
    except ValueError as error:
        raise ValueError(f"SPANWATCH_MASK_PATTERNS holds a JSON list of regular expressions: {error}") from None
    name = os.environ.get("SPANWATCH_MASK_FUNCTION", "").strip()
    try:
        function = resolve_name(name) if name else None
    except Exception as error:
        raise ValueError(f"SPANWATCH_MASK_FUNCTION: cannot load {name}: {type(error).__name__}: {error}") from None
    return RecordOptions(patterns=patterns, function=function)


def dimensions() -> dict[str, str]:
    found = {}
    for pair in filter(str.strip, os.environ.get("SPANWATCH_DIMENSIONS", "").split(",")):
        name, _, value = map(label, pair.partition("="))
        if not (name and value):
            raise ValueError(f"SPANWATCH_DIMENSIONS holds pairs such as team=search,user=ana, not {pair!r}")
        found[name] = value
    return found


def phrases() -> "Phrases":
    from spanwatch.spans.own_phrases import as_phrases  # only a hook that reads results needs it

    try:
        return as_phrases(json.loads(os.environ.get("SPANWATCH_PHRASES") or "null"))
    except ValueError as error:
        raise ValueError(f"SPANWATCH_PHRASES holds the settings' [phrases] as JSON: {error}") from None
