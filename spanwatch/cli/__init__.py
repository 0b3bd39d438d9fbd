"""The `spanwatch` command. Each command imports what is slow to import when it runs, so that `--help` is quick."""

import sys

import typer

from spanwatch.cli import alerts, backtest, budgets, compare, doctor, orders, replay, report, runs, server
from spanwatch.common.errors import UserError

app = typer.Typer(
    help="Watch AI agents through their OpenTelemetry spans: detect trouble, alert, and stop bad runs.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for module in (server, doctor, replay, backtest, runs, report, compare, budgets, orders, alerts):
    app.add_typer(module.app)


def main() -> None:
    try:
        app(prog_name="spanwatch")
    except UserError as error:
        sys.exit(f"spanwatch: {error}")
