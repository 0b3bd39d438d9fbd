"""The past runs that `backtest` and `tune` read."""

import logging
import sys
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanwatch.common.errors import UserError

if TYPE_CHECKING:
    from spanwatch.backtest.outcomes import Outcomes
    from spanwatch.backtest.recording import Recording
    from spanwatch.settings import Settings


class OutputFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


Files = Annotated[list[Path] | None, typer.Argument(metavar="[FILE]...", help="Files or folders of spans; - is stdin.")]
Kafka = Annotated[str | None, typer.Option(metavar="BOOTSTRAP", help="Read a Kafka topic of OTLP records.")]
Topic = Annotated[str | None, typer.Option(metavar="NAME", help="Default: the server's input topic.")]
Since = Annotated[
    str | None, typer.Option(metavar="WHEN", help="On Kafka: an age such as 7d, or an ISO date or time. Default: all.")
]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="In the same forms as --since. Default: now.")]
Successes = Annotated[
    list[str] | None,
    typer.Option("--success", metavar="OUTCOME", help="Only these values of `outcome` mean success. Repeatable."),
]


def recording(
    settings: "Settings",
    outcomes: "Outcomes",
    files: list[Path] | None,
    kafka: str | None,
    topic: str | None,
    since: str | None,
    until: str | None,
) -> "Recording":
    """`settings` already hold `kafka` and `topic`."""
    from spanwatch.backtest.recording import Recording
    from spanwatch.cli._history import checked
    from spanwatch.cli._printing import warn
    from spanwatch.history.views.query import Window
    from spanwatch.intake.files.reading import read_files
    from spanwatch.streams.runtime import prepare

    if files and (kafka or topic or since or until):
        raise UserError("--kafka, --topic, --since and --until are for a Kafka topic, and cannot go with files")
    if not files and not settings.kafka.bootstrap:
        raise UserError("name files of spans, or a broker with --kafka")
    prepare()
    if files:
        source = partial(read_files, files, progress=sys.stderr.isatty())
        return Recording(source, outcomes, warn, rereadable=all(path.is_file() or path.is_dir() for path in files))
    from spanwatch.backtest.topic import read_topic

    start, end = checked(Window, since=since or "all", until=until or "0s").bounds
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # a failure ends in one line of our own
    return Recording(partial(read_topic, settings.kafka, start, end), outcomes, warn)


def percent(share: float) -> str:
    return f"{share:.2%}" if share >= 0.0001 or not share else f"{share:.4%}"
