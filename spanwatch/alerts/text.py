"""Makes text from spans safe to store, show and send."""

import re
from collections.abc import Iterable
from functools import lru_cache

_SECRETS = re.compile(
    r"""
    # A known prefix, and then something that is not a row of short lower-case words.
      (?<![A-Za-z0-9])(?:sk|pk|rk|xai|pplx|nvapi|glpat|xox[a-z]|xapp|gh[opsur]|github_pat|gsk|hf|npm|r8|whsec|lsv2)
      [-_](?=[\w-]*(?:[A-Z]|[a-z]\d|\d[a-z]|\d{8}|[a-z]{16}))[\w+/=-]{16,}
    | (?:AKIA|ASIA)[A-Z0-9]{16}
    | (?:AIza|ya29\.)[\w-]{20,}
    | \beyJ[\w-]{8,}\.[\w.-]{8,}
    | -----BEGIN[ A-Z]*PRIVATE\ KEY.*
    | hooks\.slack\.com/\S+
    | (?<=://)[^\s/:@]*:[^\s/@]+(?=@)
    | \b(?i:bearer|basic)\ (?=\S*[0-9=])[\w.~+/=-]{12,}
    | (?i:api[-_]?key|secret|password|passwd|token)["']?(?:=["']?|:\ ?["']|:\ ?(?=\S*\d))[^\s"'&,;]{6,}
    """,
    re.VERBOSE,
)
_EMAIL = re.compile(r"(?<![\w.%+-])[\w.%+-]+(?:@|%40)[\w-]+(?:\.[\w-]+)*\.[^\W\d_]{2,}")
_BREAKS = re.compile(r"[\t-\r\x85\u2028\u2029]+")
# Controls, zero-width and direction marks, lone surrogates and tag characters: all can hide or reorder text.
_HIDDEN = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff\ud800-\udfff\U000e0000-\U000e007f]"
)
_LIVE = re.compile(
    r"""
      (?<=:)(?=//) | (?<=@)(?=\w) | (?<=\])(?=\() | (?<=mailto:)
    # Bare domains, but not names such as db.query.
    | (?<=www\.) | (?<=\w\.)(?=[a-z]{2,24}/|(?:[a-z]{2}|com|net|org|info|biz|app|dev|xyz|top|site|online|link)\b)
    """,
    re.VERBOSE | re.IGNORECASE,
)

# Masking looks this far past the cut, so that a secret which straddles it is still recognised.
_OVERLAP = 300


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def clean(text: str, limit: int = 200, masks: Iterable[re.Pattern[str]] = ()) -> str:
    """One line of at most `limit` characters, with keys, e-mail addresses and matches of `masks` hidden."""
    return _clean(text[: limit + _OVERLAP], len(text) > limit + _OVERLAP, limit, tuple(masks))


@lru_cache(256)  # the findings of one order or one outage have nearly all their words in common
def _clean(text: str, goes_on: bool, limit: int, masks: tuple[re.Pattern[str], ...]) -> str:
    line = _HIDDEN.sub("", _BREAKS.sub(" ", text))
    rules = [(_SECRETS, "[secret]"), (_EMAIL, "[email]"), *((mask, "[masked]") for mask in masks)]
    # Every rule sees the whole line, or what one had replaced could hide the rest of a match from the next.
    hidden = sorted((*match.span(), label) for rule, label in rules for match in rule.finditer(line) if match[0])
    parts: list[str] = []
    position = 0
    for start, end, label in hidden:
        if start >= position:
            parts += line[position:start], label
        position = max(position, end)
    return clip("".join(parts) + line[position:] + "…" * goes_on, limit)


def inert(text: str) -> str:
    """Break up what a chat service would turn into a mention or a link, with spaces of no width."""
    return _LIVE.sub("\u200b", text)


def no_tags(text: str) -> str:
    """For services that pass text on to others as it is, where `<!channel>` or `<a href>` would come alive."""
    return text.replace("<", "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}")


def plain_text(text: str) -> str:
    return no_tags(inert(text))
