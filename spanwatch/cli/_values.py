"""Durations as people type them, and times as they read them."""

import re
from datetime import UTC, datetime

from spanwatch.common.errors import UserError

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = (
    r"\s*(\d+(?:\.\d+)?)\s*(?:(s)(?:ec(?:ond)?s?)?|(m)(?:in(?:ute)?s?)?|(h)(?:rs?|ours?)?|(d)(?:ays?)?|(w)(?:eeks?)?)"
)


def seconds(duration: str) -> float:
    text = duration.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise UserError(f"{duration!r} is not a duration such as 90s, 30m, 1h30m or 7d")
    return sum(float(number) * _UNITS["".join(unit)] for number, *unit in re.findall(_PART, text))


def moment(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}Z"
