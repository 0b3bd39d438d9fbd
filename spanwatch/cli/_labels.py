"""LABEL=VALUE arguments, which describe findings."""

from collections.abc import Sequence
from typing import Annotated

import typer

from spanwatch.errors import UserError

HELP = "Labels are agent, detector, subject, tool, scope, severity, action and dimension.NAME."

Matchers = Annotated[list[str], typer.Argument(metavar="LABEL=VALUE...", help=f"{HELP} Values may hold * and ?.")]


def parse_labels(arguments: Sequence[str]) -> dict[str, str]:
    from spanwatch.alerts.matching import check_match

    labels: dict[str, str] = {}
    for argument in arguments:
        label, equals, value = (part.strip() for part in argument.partition("="))
        if not equals:
            raise UserError(f"{argument!r} should be LABEL=VALUE, such as agent=shop-agent")
        if label in labels:
            raise UserError(f"{label!r} is given twice, and a finding has only one")
        labels[label] = value
    try:
        check_match({label: [value] for label, value in labels.items()})
    except ValueError as error:
        raise UserError(str(error)) from None
    return labels
