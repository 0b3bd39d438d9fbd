"""The `spanwatch` command. Each module here has an `app` with its commands, and imports what they need lazily."""

import importlib
import pkgutil
import sys

import typer

from spanwatch.common.errors import UserError


def main() -> None:
    app = typer.Typer(
        help="Watch AI agents through their OpenTelemetry spans: detect trouble, alert, and stop bad runs.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            app.add_typer(importlib.import_module(f"{__name__}.{module.name}").app)
    try:
        app(prog_name="spanwatch")
    except UserError as error:
        sys.exit(f"spanwatch: {error}")
