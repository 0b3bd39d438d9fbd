"""LABEL=VALUE arguments, which describe findings."""

from collections.abc import Sequence
from typing import Annotated

import typer

from spanwatch.common.errors import UserError

HELP = "Labels are agent, detector, subject, tool, scope, severity, action and dimension.NAME."

Matchers = Annotated[list[str], typer.Argument(metavar="LABEL=VALUE...", help=f"{HELP} Values may hold * and ?.")]


def parse_match(arguments: Sequence[str]) -> dict[str, list[str]]:
    """A label that is given twice has both of its values."""
    from spanwatch.alerts.matching import check_match

    match: dict[str, list[str]] = {}
    for argument in arguments:
        label, equals, value = (part.strip() for part in argument.partition("="))
        if not equals:
            raise UserError(f"{argument!r} should be LABEL=VALUE, such as agent=shop-agent")
        match.setdefault(label, []).append(value)
    try:
        check_match(match)
    except ValueError as error:
        raise UserError(str(error)) from None
    return match


def parse_labels(arguments: Sequence[str]) -> dict[str, str]:
    """Those of one finding."""
    match = parse_match(arguments)
    for label, values in match.items():
        if len(values) > 1:
            raise UserError(f"{label!r} is given twice, and a finding has only one")
    return {label: value for label, (value,) in match.items()}
