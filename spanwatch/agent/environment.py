"""The settings of the hook and of the gateway plug-in, which have no code of the user's to call `connect()`."""

import json
import os
from typing import TYPE_CHECKING

from spanwatch.spans.values import label

if TYPE_CHECKING:
    from spanwatch.spans.own_phrases import Phrases

_SWITCH = {"true": True, "1": True, "false": False, "0": False, "": False}


def service(default: str) -> str:
    return label(os.environ.get("SPANWATCH_SERVICE")) or default


def hints() -> bool:
    given = os.environ.get("SPANWATCH_HINTS", "").strip().lower()
    if given not in _SWITCH:
        raise ValueError(f"SPANWATCH_HINTS is true or false, not {given!r}")
    return _SWITCH[given]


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
