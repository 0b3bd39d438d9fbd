"""Makes text from spans safe to store, show and send."""

import re
from collections.abc import Iterable

_SECRETS = re.compile(
    r"""
      \b(?:sk|pk|rk|xai|pplx|nvapi|glpat|xox[a-z]|xapp)[-_](?=[\w-]*[A-Z0-9])[\w-]{16,}
    | \b(?:gh[opsur]|github_pat|gsk|hf|npm|r8|whsec|lsv2)_(?=\w*[A-Z0-9])[\w+/=]{20,}
    | \b(?:AKIA|ASIA)[A-Z0-9]{16}
    | \b(?:AIza|ya29\.)[\w-]{20,}
    | \beyJ[\w-]{8,}\.[\w.-]{8,}
    | -----BEGIN[ A-Z]*PRIVATE\ KEY.*
    | hooks\.slack\.com/\S+
    | (?<=://)[^\s/:@]*:[^\s/@]+(?=@)
    | \b(?i:bearer|basic)\ (?=\S*[0-9=])[\w.~+/=-]{12,}
    | (?i:api[-_]?key|secret|password|passwd|token)["']?(?:=["']?|:\ ?["']|:\ ?(?=\S*\d))[^\s"'&,;]{6,}
    """,
    re.VERBOSE,
)
_EMAIL = re.compile(r"(?<![\w.%+-])[\w.%+-]+@[\w-]+(?:\.[\w-]+)*\.[A-Za-z]{2,}")
_BREAKS = re.compile(r"[\t-\r\x85\u2028\u2029]+")
# Controls, zero-width and direction marks, lone surrogates and tag characters: all can hide or reorder text.
_HIDDEN = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff\ud800-\udfff\U000e0000-\U000e007f]"
)
_LIVE = re.compile(r"(?<=:)(?=//)|(?<=@)(?=\w)|(?<=\])(?=\()|(?<=\w\.)(?=[^\W\d]{2})|(?<=[#~])(?=[^\W\d])")

# Masking looks this far past the cut, so that a secret which straddles it is still recognised.
_OVERLAP = 300


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def clean(text: str, limit: int = 200, masks: Iterable[re.Pattern[str]] = ()) -> str:
    """One line of at most `limit` characters, with keys, e-mail addresses and matches of `masks` hidden."""
    line = _HIDDEN.sub("", _BREAKS.sub(" ", text[: limit + _OVERLAP]))
    for mask in masks:
        line = mask.sub(lambda match: "[masked]" if match[0] else "", line)
    line = _SECRETS.sub("[secret]", line)
    if "@" in line:
        line = _EMAIL.sub("[email]", line)
    return clip(line + "…" * (len(text) > limit + _OVERLAP), limit)


def inert(text: str) -> str:
    """Break up what a chat service would turn into a mention or a link, with spaces of no width."""
    return _LIVE.sub("\u200b", text)
