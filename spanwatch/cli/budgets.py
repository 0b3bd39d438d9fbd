"""`spanwatch budgets`."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import typer

from spanwatch.cli.client import get
from spanwatch.cli.options import DEFAULT_SERVER, Server, TableFormat
from spanwatch.cli.output import moment, print_csv, print_json, print_table
from spanwatch.common.terminal import plain

app = typer.Typer()


class BalanceRow(NamedTuple):
    budget: str
    name: str
    unit: str
    limit: float
    used: float
    left: float
    resets: str
    since: str
    unpriced_calls: int
    refused_runs: int


@app.command()
def budgets(
    name: Annotated[str, typer.Argument(help="Only this tenant, user, session or agent.")] = "",
    limit: Annotated[int, typer.Option(min=1, help="The most names to show for each budget, the fullest first.")] = 20,
    format: TableFormat = "text",
    server: Server = DEFAULT_SERVER,
) -> None:
    """Show what each daily, monthly and session budget has left."""
    answer = get(server, "/api/budgets", name=name, limit=limit)
    if format == "json":
        print_json(answer)
    elif format == "csv":
        print_csv(BalanceRow._fields, _rows(answer["budgets"]))
    elif answer["budgets"]:
        _print_text(answer["budgets"], one_name=bool(name))
    else:
        print("No daily, monthly or session budget is set. They go under [detectors.budget] in the settings.")


def _rows(budgets: list[dict[str, Any]]) -> Iterator[BalanceRow]:
    for budget in budgets:
        resets, since = (moment(budget[key]) if budget[key] else "" for key in ("resets", "since"))
        for balance in budget["balances"]:
            counts = balance["unpriced_calls"], balance["refused_runs"]
            for unit, limit in budget["limits"].items():
                used, left = balance["used"][unit], balance["left"][unit]
                yield BalanceRow(budget["budget"], balance["name"], unit, limit, used, left, resets, since, *counts)


def _print_text(budgets: list[dict[str, Any]], one_name: bool) -> None:
    from spanwatch.detectors.builtin.budget.balances import used_and_left
    from spanwatch.detectors.wording import amount

    lines = []
    for row in _rows(budgets):
        used, left = used_and_left(row.used, row.left, row.unit, row.unpriced_calls)
        amounts = amount(row.limit, row.unit), used, left if row.left else "spent"
        lines.append([row.budget, row.name or "all runs", *amounts, f"{row.refused_runs:,}", row.since, row.resets])
    print_table(["budget", "name", "limit", "used", "left", "refused", "since", "resets"], lines, left=(0, 1, 6, 7))
    for budget in budgets:
        if hidden := budget["accounts"] - len(budget["balances"]):
            print(plain(f"{budget['budget']}: {budget['spent']:,} spent in all, and {hidden:,} more not shown."))
        elif not budget["accounts"]:
            print(plain(f"{budget['budget']}: nothing is counted {'under that name' if one_name else 'yet'}."))
