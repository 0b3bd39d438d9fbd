"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_SERVER = "http://127.0.0.1:4318"

Config = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", envvar="SPANWATCH_CONFIG", help="A TOML settings file.")
]
Detectors = Annotated[
    list[str] | None, typer.Option("--detector", metavar="MODULE:CLASS", help="Load your own detector. Repeatable.")
]
Server = Annotated[str, typer.Option("--server", metavar="URL", envvar="SPANWATCH_URL", help="A running server.")]
Author = Annotated[str | None, typer.Option("--author", help="Who you are, for the audit log. Default: your login.")]
Webhooks = Annotated[
    list[str] | None,
    typer.Option("--webhook", metavar="URL", envvar="SPANWATCH_WEBHOOK", help="POST alerts here as JSON. Repeatable."),
]
Slacks = Annotated[
    list[str] | None,
    typer.Option("--slack", metavar="URL", envvar="SPANWATCH_SLACK", help="A Slack incoming webhook. Repeatable."),
]
Kafka = Annotated[
    str | None, typer.Option("--kafka", metavar="BOOTSTRAP", envvar="SPANWATCH_KAFKA", help="Brokers, as HOST:PORT.")
]
Messages = Annotated[bool, typer.Option("--messages", help="Also print what Slack would have received.")]
