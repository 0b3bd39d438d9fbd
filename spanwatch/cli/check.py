"""`spanwatch check`."""

from pathlib import Path
from typing import Annotated

import typer

from spanwatch.cli._options import Config, Detectors

app = typer.Typer()


@app.command()
def check(
    file: Annotated[Path | None, typer.Argument(help="The same as --config.")] = None,
    config: Config = None,
    detector: Detectors = None,
) -> None:
    """Validate the settings, and load the detectors that they name."""
    from spanwatch.settings import load_settings
    from spanwatch.streams.context import Context

    settings = load_settings(file or config, load=detector)
    names = dict.fromkeys(plugin.name for plugin in Context(settings).plugins)
    print(f"{file or config or 'The default settings'}: OK")
    print(f"detectors: {', '.join(names) or 'none'}")
    print(f"destinations: {', '.join(settings.alerts.all_destinations()) or 'none'}")
