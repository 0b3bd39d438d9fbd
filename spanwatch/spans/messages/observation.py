"""Fingerprints what a prompt shows a model, without the clock and the counters that agents print at every turn.

Ids stay. Two prompts that differ only in an order number are two pieces of work, and must not look like a loop.
"""

import re
from collections.abc import Iterable

from xxhash import xxh3_64, xxh3_64_intdigest

_EDGE = 1000  # clocks and counters stand near the ends of a text, and its middle is not searched
_MAX_REMEMBERED = 4096

_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?"
_OF = r" ?(?:/|of|out of) ?\d+"
_NOISE = re.compile(
    rf"""(?:\d{{4}}[-/]\d\d[-/]\d\d[t\ ])? \d{{1,2}}:\d\d:\d\d (?:[.,]\d+)?              # a time to the second
      | (?:\b(?:time|now|date|datetime|today)\b|时间|现在) [^\n]{{0,40}}? {_CLOCK}       # a time that is called one
      | (?:\belapsed|耗时|用时) \D{{0,12}} [\d.]+
      | \b(?:step|attempt|retry|try|iteration|turn|round) [\ :=#]{{0,3}} \d+ {_OF.replace(" ", "[ ]")}
      | \b(?:step|attempt|retry|iteration) (?:[_\ ]?(?:number|count))? ["\ :=#]{{0,4}} \d+ (?=[:,)\]}}\n]|\.\s|\.?$)
      | \b\d+\ (?:steps?|attempts?|retries|tries|iterations?|turns?)\ (?:left|remain)
      | 第\ ?\d+\ ?(?:/\ ?\d+\ ?)?(?:步|轮|次[尝重]试) | (?:步骤|尝试|重试)(?:次数)?[\ :\uff1a]{{0,2}}\d+(?:/\d+)?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_has_digit = re.compile(r"[0-9]").search
# Instructions and tasks come again in every prompt. Only fingerprints are kept: the exact one, and the masked one.
_remembered: dict[int, int] = {}


def observe(shown: Iterable[str | bytes | None]) -> int | None:
    """None if any part is unknown, because what is left out may be just what has changed."""
    digest = xxh3_64()
    for part in shown:
        if part is None:
            return None
        found = _masked(part) if isinstance(part, str) else xxh3_64_intdigest(part)
        digest.update(found.to_bytes(8))
    return digest.intdigest() >> 1


def _masked(text: str) -> int:
    exact = xxh3_64_intdigest(text.encode(errors="replace"))
    found = _remembered.get(exact)
    if found is None:
        head, rest = text[:_EDGE], text[_EDGE:]
        text = _mask(head) + rest[:-_EDGE] + _mask(rest[-_EDGE:]) if len(rest) > _EDGE else _mask(text)
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        found = _remembered[exact] = xxh3_64_intdigest(text.encode(errors="replace"))
    return found


def _mask(text: str) -> str:
    return _NOISE.sub("", text) if _has_digit(text) else text
