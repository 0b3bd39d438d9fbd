"""Picks findings by their labels, for routes and silences."""

from collections.abc import Mapping
from typing import get_args

from spanwatch.common.problems import suggestion
from spanwatch.control.erasures import DIMENSION_LABEL
from spanwatch.control.records import FindingRecord
from spanwatch.detectors.finding import Severity
from spanwatch.spans.patterns import fits

Labels = dict[str, str]
Match = Mapping[str, str | list[str]]  # for each label a pattern, or several of which one must fit

LABELS = ("agent", "detector", "subject", "tool", "scope", "severity", "action")
_CHOICES = {"scope": ("run", "fleet"), "severity": get_args(Severity), "action": ("notify", "steer", "kill")}
_LONGEST = 300
_MOST_DIMENSIONS = 32


def labels_of(finding: FindingRecord) -> Labels:
    dimensions = list(finding.dimensions.items())[:_MOST_DIMENSIONS]
    return {name: getattr(finding, name)[:_LONGEST] for name in LABELS} | {
        DIMENSION_LABEL + name[:_LONGEST]: value[:_LONGEST] for name, value in dimensions
    }


def patterns_of(match: Match) -> dict[str, list[str]]:
    return {label: [value] if isinstance(value, str) else value for label, value in match.items()}


def spell(match: Match, separator: str = ", ") -> str:
    return separator.join(f"{label}={each}" for label, patterns in patterns_of(match).items() for each in patterns)


def check_match(match: dict[str, list[str]]) -> dict[str, list[str]]:
    """Raise ValueError for a condition that nothing could ever meet."""
    for label, patterns in match.items():
        if label not in LABELS and not (label.startswith(DIMENSION_LABEL) and label != DIMENSION_LABEL):
            hint = suggestion(label, LABELS) or f"; use {', '.join(LABELS)} or dimension.NAME"
            raise ValueError(f"cannot match on {label[:60]!r}{hint}")
        if not patterns:
            raise ValueError(f"{label} needs at least one value")
        for pattern in patterns:
            if len(pattern) > _LONGEST:
                raise ValueError(f"a value to match has at most {_LONGEST} characters")
            if label in _CHOICES and not any(fits(choice, pattern) for choice in _CHOICES[label]):
                raise ValueError(f"{label} is one of {', '.join(_CHOICES[label])}, never {pattern!r}")
    return match
