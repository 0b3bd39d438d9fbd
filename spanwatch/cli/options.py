"""Options that commands of several kinds share."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from spanwatch.common.errors import UserError

DEFAULT_SERVER = "http://127.0.0.1:4318"

Config = Annotated[Path | None, typer.Option(metavar="FILE", envvar="SPANWATCH_CONFIG", help="A TOML settings file.")]
Detectors = Annotated[
    list[str] | None, typer.Option("--detector", metavar="MODULE:CLASS", help="Load your own detector. Repeatable.")
]
Server = Annotated[str, typer.Option(metavar="URL", envvar="SPANWATCH_URL", help="A running server.")]
Author = Annotated[
    str | None, typer.Option(metavar="NAME", help="Who you are, for the audit log. Default: your login.")
]
Webhooks = Annotated[
    list[str] | None,
    typer.Option("--webhook", metavar="URL", envvar="SPANWATCH_WEBHOOK", help="POST alerts here as JSON. Repeatable."),
]
Slacks = Annotated[
    list[str] | None,
    typer.Option("--slack", metavar="URL", envvar="SPANWATCH_SLACK", help="A Slack incoming webhook. Repeatable."),
]
Messages = Annotated[bool, typer.Option("--messages", help="Also print what Slack would have received.")]
Reason = Annotated[str, typer.Option(help="Why, for the audit log.")]
Format = Annotated[Literal["text", "json"], typer.Option(help="How to print it.")]
TableFormat = Annotated[Literal["text", "csv", "json"], typer.Option(help="How to print it.")]
Files = Annotated[
    list[Path] | None, typer.Argument(metavar="[FILE]...", help="Files or folders of spans. Default: the server.")
]
Since = Annotated[str, typer.Option(metavar="WHEN", help='An age such as 24h or 7d, an ISO date or time, or "all".')]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="In the same forms as --since.")]
Agent = Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent.")]

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = (
    r"\s*(\d+(?:\.\d+)?)\s*(?:(s)(?:ec(?:ond)?s?)?|(m)(?:in(?:ute)?s?)?|(h)(?:rs?|ours?)?|(d)(?:ays?)?|(w)(?:eeks?)?)"
)


def seconds(duration: str) -> float:
    text = duration.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise UserError(f"{duration!r} is not a duration such as 90s, 30m, 1h30m or 7d")
    return sum(float(number) * _UNITS["".join(unit)] for number, *unit in re.findall(_PART, text))
