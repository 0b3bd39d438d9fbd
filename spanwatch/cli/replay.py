"""`spanwatch replay`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from spanwatch.cli.options import Config, Detectors, Messages
from spanwatch.cli.output import warn
from spanwatch.common.errors import UserError

app = typer.Typer()


@app.command()
def replay(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Files or folders of spans; - is stdin.")],
    config: Config = None,
    detector: Detectors = None,
    format: Annotated[Literal["text", "jsonl"], typer.Option(help="jsonl: a line for each finding and run.")] = "text",
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a report, as one file.")] = None,
    content: Annotated[bool, typer.Option("--content", help="Put the runs' conversations in it, masked.")] = False,
    messages: Messages = False,
) -> None:
    """Run the detectors over files of spans. Nothing is sent."""
    from spanwatch.cli.results import print_lines, print_posts, print_text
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
    batches = host.read(files, warn, progress=True)
    if html:
        from spanwatch.web.console.share import replay_to_html

        results = replay_to_html(html, host, batches, files)
    else:
        results = host.run(batches)
    (print_lines if format == "jsonl" else print_text)(results)
    if rehearsal:
        (print_lines if format == "jsonl" else print_posts)(rehearsal.posts())
    for limit, count in host.context.limits_hit.items():
        warn(f"the limit {limit} was reached {count:,} times, so results may be incomplete; see docs/operate/limits.md")
