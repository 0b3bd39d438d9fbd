"""`spanwatch replay`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from spanwatch.cli._options import Config, Detectors, Messages
from spanwatch.common.errors import UserError

app = typer.Typer()


class ReplayFormat(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"


@app.command()
def replay(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Files or folders of spans; - is stdin.")],
    config: Config = None,
    detector: Detectors = None,
    format: Annotated[
        ReplayFormat, typer.Option(help="jsonl gives a line for each finding and each run.")
    ] = ReplayFormat.TEXT,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a report, as one file.")] = None,
    content: Annotated[bool, typer.Option("--content", help="Put the runs' conversations in it, masked.")] = False,
    messages: Messages = False,
) -> None:
    """Run the detectors over files of spans. Nothing is sent."""
    from spanwatch.cli._printing import print_lines, print_posts, print_text, warn
    from spanwatch.settings import load_settings
    from spanwatch.streams.replay import Replay
    from spanwatch.streams.runtime import prepare

    if content and not html:
        raise UserError("--content is for the report, so it needs --html FILE")
    host = Replay(load_settings(config, load=detector), with_calls=bool(html))
    if content:
        host.keep_content()
    rehearsal = host.rehearse() if messages else None
    prepare()
    batches = host.read(files, warn, progress=sys.stderr.isatty())
    if html:
        from spanwatch.web.console.share import replay_to_html

        results = replay_to_html(html, host, batches, files)
    else:
        results = host.run(batches)
    (print_lines if format is ReplayFormat.JSONL else print_text)(results)
    if rehearsal:
        (print_lines if format is ReplayFormat.JSONL else print_posts)(rehearsal.posts())
    for limit, count in host.context.limits_hit.items():
        warn(f"the limit {limit} was reached {count:,} times, so results may be incomplete; see docs/operate/limits.md")
