"""Reads a user's phrases as they are given, under `[phrases]` in the settings or through `connect()`."""

from collections.abc import Mapping, Sequence
from dataclasses import fields

from spanwatch.content.results.own_phrases import NO_PHRASES, Phrases

GivenPhrases = Phrases | Mapping[str, str | Sequence[str]] | None


def as_phrases(given: GivenPhrases) -> Phrases:
    if given is None or isinstance(given, Phrases):
        return given or NO_PHRASES
    kinds = [field.name for field in fields(Phrases)]
    if not isinstance(given, Mapping):
        raise ValueError(f"phrases must be a dict, with lists of texts under {', '.join(kinds)}")
    if unknown := [kind for kind in given if kind not in kinds]:
        raise ValueError(f"{unknown[0]!r} is no kind of phrase: the kinds are {', '.join(kinds)}")
    return Phrases(**given) if given else NO_PHRASES
