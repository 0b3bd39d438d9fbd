"""`spanwatch report`."""

from textwrap import fill
from typing import TYPE_CHECKING, Annotated

import typer

from spanwatch.cli.options import DEFAULT_SERVER, Agent, Config, Detectors, Files, Server, Since, TableFormat, Until
from spanwatch.cli.output import print_csv, print_json, print_table
from spanwatch.common.errors import UserError
from spanwatch.common.figures import money, number, percent
from spanwatch.common.terminal import plain

if TYPE_CHECKING:
    from spanwatch.history.views.advice import Advice
    from spanwatch.history.views.costs import Breakdown

app = typer.Typer()


@app.command()
def report(
    files: Files = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="agent, model, tool, cause, step, or a dimension such as user. Repeatable."),
    ] = None,
    advice: Annotated[
        bool, typer.Option("--advice", help="In place of the tables, show changes that would have saved money.")
    ] = False,
    since: Since = "all",
    until: Until = None,
    agent: Agent = None,
    limit: Annotated[
        int | None, typer.Option(help="Rows in a table; the rest are summed. Default: 25 as text, else all.")
    ] = None,
    format: TableFormat = "text",
    server: Server = DEFAULT_SERVER,
    config: Config = None,
    detector: Detectors = None,
) -> None:
    """Show what runs cost, by agent, model, tool, cause, step or any dimension."""
    from spanwatch.cli.history import USUAL_DIMENSIONS, checked, open_source
    from spanwatch.common.problems import suggestion
    from spanwatch.history.views.advice import advice as find_advice
    from spanwatch.history.views.costs import PREFIX, CostRow, breakdown, groupings
    from spanwatch.history.views.query import MOST_ROWS, CostQuery, Window

    if advice:
        if by or limit is not None:
            raise UserError("--advice shows no table, so it takes no --by or --limit")
        window = checked(Window, since=since, until=until, agent=agent)
        with open_source(files, server, config, detector) as source:
            _print_advice(source.ask("/api/advice", find_advice, window).advice, format)
        return
    if limit is None:
        limit = 25 if format == "text" else MOST_ROWS
    names = [name.strip() for each in by or ["agent,model,tool"] for name in each.split(",")]
    queries = [checked(CostQuery, by=name, since=since, until=until, agent=agent, limit=limit) for name in names]
    with open_source(files, server, config, detector) as source:
        known = source.ask("/api/costs/groupings", groupings).by
        for name in names:
            if name not in known and name.removeprefix(PREFIX) not in (*known, *USUAL_DIMENSIONS):
                hint = suggestion(name, known) or f"; there are {', '.join(known)}"
                raise UserError(plain(f"--by: no run has the dimension {name!r}{hint}"))
        tables = [source.ask("/api/costs", breakdown, query) for query in queries]
    if format == "json":
        print_json(tables)
    elif format == "csv":
        columns = CostRow.__struct_fields__[:-1]
        rows = ([table.by, *(getattr(row, column) for column in columns)] for table in tables for row in table.rows)
        print_csv(["by", *columns], rows)
    else:
        _print_costs(tables)


def _print_advice(pieces: list["Advice"], format: str) -> None:
    from msgspec.structs import astuple

    from spanwatch.history.views.advice import LEAST_SHARE, Advice

    if format == "json":
        print_json(pieces)
    elif format == "csv":
        print_csv(Advice.__struct_fields__, map(astuple, pieces))
    elif not pieces:
        print(f"No advice: no change would have saved a cent and {percent(LEAST_SHARE)} of an agent's cost.")
    else:
        by_agent: dict[str, list[str]] = {}
        for each in pieces:
            by_agent.setdefault(each.agent, []).append(f"  {each.kind:<9} {plain(each.summary)}")
        for agent, lines in by_agent.items():
            print(plain(agent), *lines, "", sep="\n")
        print("Figures for one agent overlap, so do not add them up. They are worked out like this:")
        for kind, method in {each.kind: each.method for each in pieces}.items():
            print(fill(method, 100, initial_indent=f"  {kind:<9} ", subsequent_indent=" " * 12))


def _print_costs(tables: list["Breakdown"]) -> None:
    for table in tables:
        print_table(
            [table.by, "cost", "share", "runs", "a success", "calls", "input", "cached", "output"],
            (
                [
                    *(row.name, money(row.cost_usd), percent(row.share), number(row.runs)),
                    *(money(row.cost_per_success_usd), number(row.calls), number(row.input_tokens)),
                    *(percent(row.cache_share), number(row.output_tokens)),
                ]
                for row in (*table.rows, table.total)
            ),
        )
        print()
    last = tables[-1]
    if last.total.unpriced_calls:
        print(f"Calls with no known price or no token counts, and so not in the cost: {last.total.unpriced_calls:,}.")
    if last.open_runs:
        print(f"Open runs, counted once they close: {last.open_runs:,}, at {money(last.open_cost_usd)} so far.")
