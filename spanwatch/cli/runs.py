"""The commands that find stored runs, write them out and erase them."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from spanwatch.cli.client import post
from spanwatch.cli.options import DEFAULT_SERVER, Agent, Author, Config, Detectors, Files, Format, Server, Since, Until
from spanwatch.cli.output import print_json, print_table
from spanwatch.common.errors import UserError
from spanwatch.common.figures import cost, duration, number, utc
from spanwatch.common.terminal import plain

if TYPE_CHECKING:
    from spanwatch.history.views.listing import RunLine, RunList

app = typer.Typer()

Flagged = Annotated[bool, typer.Option("--flagged", help="Only runs with a finding.")]
Failed = Annotated[bool, typer.Option("--failed", help="Only runs that failed.")]
Killed = Annotated[bool, typer.Option("--killed", help="Only runs that were killed.")]
Finding = Annotated[str | None, typer.Option(metavar="DETECTOR", help="Only runs that it flagged.")]
Where = Annotated[list[str] | None, typer.Option(metavar="DIMENSION=VALUE", help="Only such runs. Repeatable.")]
Began = Annotated[str | None, typer.Option(metavar="WHEN", help="An age such as 24h, or an ISO date or time.")]


@app.command()
def runs(
    search: Annotated[
        str | None,
        typer.Argument(metavar="[TEXT]", help="A trace id or its first characters, an agent, or a dimension's value."),
    ] = None,
    began_since: Began = None,
    began_until: Began = None,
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
    format: Format = "text",
    server: Server = DEFAULT_SERVER,
    config: Config = None,
    detector: Detectors = None,
) -> None:
    """Find runs: search, filter and sort them, a page at a time."""
    from spanwatch.cli.history import checked, open_source
    from spanwatch.history.views.listing import find_runs
    from spanwatch.history.views.query import RunQuery

    only = _chosen(open=live, flagged=flagged, failed=failed, killed=killed)
    filters = {"only": only, "detector": finding, "where": where or [], "agent": agent}
    paging = {"order": order, "limit": limit, "before": before, "after": after, "last": last}
    query = checked(RunQuery, q=search, began_since=began_since, began_until=began_until, **filters, **paging)
    with open_source(file, server, config, detector) as source:
        source.check_dimensions(query.where)
        page = source.ask("/api/runs", find_runs, query)
    if format == "json":
        print_json(page)
    elif page.runs:
        header = ["began (UTC)", "trace id", "agent", "status", "took", "steps", "cost", "dimensions"]
        print_table(header, map(_cells, page.runs), left=(0, 1, 2, 3, 7))
        print(_position(page), file=sys.stderr)
    else:
        print("No run matches.", file=sys.stderr)


def _chosen(**flags: bool) -> list[str]:
    return [name for name, given in flags.items() if given]


def _cells(run: "RunLine") -> list[str]:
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


@app.command()
def export(
    files: Files = None,
    flagged: Flagged = False,
    failed: Failed = False,
    killed: Killed = False,
    finding: Finding = None,
    where: Where = None,
    agent: Agent = None,
    since: Since = "all",
    until: Until = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most runs. Default: all.")] = None,
    format: Annotated[
        Literal["jsonl", "csv", "cases", "otlp"],
        typer.Option(help="cases and otlp give recorded runs, with their content, masked."),
    ] = "jsonl",
    server: Server = DEFAULT_SERVER,
    config: Config = None,
    detector: Detectors = None,
) -> None:
    """Write out runs, newest first: a line each, with totals, dimensions, findings and people's verdicts."""
    from spanwatch.cli.exporting import WRITERS
    from spanwatch.cli.history import checked, open_source
    from spanwatch.history.views.query import RunQuery

    only = _chosen(flagged=flagged, failed=failed, killed=killed)
    query = checked(RunQuery, only=only, detector=finding, where=where or [], agent=agent, since=since, until=until)
    with open_source(files, server, config, detector, content=format in ("cases", "otlp")) as source:
        source.check_dimensions(query.where)
        WRITERS[format](source, source.all_runs(query), limit)


@app.command()
def erase(
    target: Annotated[str, typer.Argument(metavar="DIMENSION=VALUE", help="Such as user=alice or tenant=acme.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Delete what is stored of a user's or a tenant's runs. Their cost stays in the totals, under no name."""
    from spanwatch.cli.history import Source

    dimension, _, value = (part.strip() for part in target.partition("="))
    if not (dimension and value):
        raise UserError(f"{target!r} should be DIMENSION=VALUE, such as user=alice")
    Source(server).check_dimensions([f"{dimension}={value}"])
    if not yes and sys.stdin.isatty():
        typer.confirm(plain(f"Erase every run of {dimension} {value}? This cannot be undone."), abort=True)
    answer = post(server, "/api/erasures", author, dimension=dimension, value=value)
    if not answer["done"]:
        print("The order is saved. History is behind, and will carry it out when it catches up.")
    elif answer["runs"]:
        print(f"Erased {answer['runs']:,} {'run' if answer['runs'] == 1 else 'runs'}.")
    else:
        print(
            f"No stored run had that {plain(dimension)}. The order still applies to silences, budgets and late spans."
        )
