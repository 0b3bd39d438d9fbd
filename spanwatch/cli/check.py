"""`spanwatch check`."""

from pathlib import Path
from typing import Annotated

import typer

from spanwatch.cli._options import Config, Detectors, Slacks, Webhooks

app = typer.Typer()


@app.command()
def check(
    file: Annotated[Path | None, typer.Argument(help="The same as --config.")] = None,
    config: Config = None,
    detector: Detectors = None,
    webhooks: Webhooks = None,
    slacks: Slacks = None,
) -> None:
    """Validate the settings, and load the detectors that they name."""
    from spanwatch.cli._printing import warn
    from spanwatch.common.problems import suggestion
    from spanwatch.engine.context import Context
    from spanwatch.settings import load_settings
    from spanwatch.spans.patterns import fits

    settings = load_settings(file or config, load=detector)
    names = dict.fromkeys(plugin.name for plugin in Context(settings).plugins)
    alerts = settings.alerts.with_urls(webhooks, slacks)
    sources = [*names, "operator", "silent_agent"]
    for number, route in enumerate(alerts.routes, 1):
        for pattern in route.match.get("detector", ()):
            if not any(fits(name, pattern) for name in sources):
                warn(f"route {number}: no detector that is on matches {pattern!r}{suggestion(pattern, sources)}")
    print(f"{file or config or 'The default settings'}: OK")
    print(f"detectors: {', '.join(names) or 'none'}")
    print(f"destinations: {', '.join(alerts.all_destinations()) or 'none'}")
