"""`spanwatch runs`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanwatch.cli._history import Agent, Failed, Finding, Flagged, Killed, Where, check_dimension, checked, source
from spanwatch.cli._options import DEFAULT_SERVER, Config, Detectors, Server
from spanwatch.cli._past import OutputFormat
from spanwatch.cli._tables import print_json, print_table

if TYPE_CHECKING:
    from spanwatch.history.views.listing import RunLine, RunList

app = typer.Typer()


@app.command()
def runs(
    search: Annotated[
        str | None,
        typer.Argument(metavar="[TEXT]", help="A trace id or its first characters, an agent, or a dimension's value."),
    ] = None,
    began_since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="An age such as 24h, or an ISO date or time.")
    ] = None,
    began_until: Annotated[str | None, typer.Option(metavar="WHEN", help="In the same forms.")] = None,
    live: Annotated[bool, typer.Option("--live", help="Only runs that are open.")] = False,
    flagged: Flagged = False,
    failed: Failed = False,
    killed: Killed = False,
    finding: Finding = None,
    where: Where = None,
    agent: Agent = None,
    order: Annotated[
        str,
        typer.Option(help="newest, oldest, most_expensive, cheapest, longest, shortest, most_steps or fewest_steps."),
    ] = "newest",
    limit: Annotated[int, typer.Option(help="The runs on a page.")] = 50,
    before: Annotated[int | None, typer.Option(metavar="CURSOR", help="The next page.")] = None,
    after: Annotated[int | None, typer.Option(metavar="CURSOR", help="The previous page.")] = None,
    last: Annotated[bool, typer.Option("--last", help="The last page.")] = False,
    file: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Read spans from here, and not a server. Repeatable.")
    ] = None,
    format: OutputFormat = OutputFormat.TEXT,
    server: Server = DEFAULT_SERVER,
    config: Config = None,
    detector: Detectors = None,
) -> None:
    """Find runs: search, filter and sort them, a page at a time."""
    from spanwatch.history.views.listing import find_runs
    from spanwatch.history.views.query import RunQuery

    states = {"open": live, "flagged": flagged, "failed": failed, "killed": killed}
    query = checked(
        RunQuery,
        q=search,
        began_since=began_since,
        began_until=began_until,
        only=[state for state, wanted in states.items() if wanted],
        detector=finding,
        where=where or [],
        agent=agent,
        order=order,
        limit=limit,
        before=before,
        after=after,
        last=last,
    )
    with source(file, server, config, detector) as ask:
        for pair in query.where:
            check_dimension(ask, pair)
        page = ask("/api/runs", find_runs, query)
    if format is OutputFormat.JSON:
        print_json(page)
    elif page.runs:
        header = ["began (UTC)", "trace id", "agent", "status", "took", "steps", "cost", "dimensions"]
        print_table(header, map(_cells, page.runs), left=(0, 1, 2, 3, 7))
        print(_position(page), file=sys.stderr)
    else:
        print("No run matches.", file=sys.stderr)


def _cells(run: "RunLine") -> list[str]:
    from spanwatch.common.figures import cost, duration, number, utc

    troubles = [words for words in (run.kill_words, run.failed and "failed") if words]
    return [
        *(utc(run.start), run.trace_id, run.agent, [*troubles, run.status][0]),
        *(duration(run.seconds), number(run.llm_calls + run.tool_calls)),
        cost(run.cost_usd, run.unpriced_calls + run.uncounted_calls),
        " ".join(f"{name}={value}" for name, value in run.dimensions.items()),
    ]


def _position(page: "RunList") -> str:
    parts = []
    if page.total is not None and page.offset is not None:
        parts.append(f"Runs {page.offset + 1:,} to {page.offset + len(page.runs):,} of {page.total:,}.")
    if page.previous is not None:
        parts.append(f"Previous page: --after {page.previous}.")
    if page.next is not None:
        parts.append(f"Next page: --before {page.next}.")
    return " ".join(parts)
