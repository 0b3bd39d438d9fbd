"""`spanwatch serve`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanwatch.cli._options import Config, Detectors, Kafka

if TYPE_CHECKING:
    from spanwatch.settings import Settings

app = typer.Typer()


@app.command()
def serve(
    config: Config = None,
    data_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", envvar="SPANWATCH_DATA_DIR", help="Default: ./spanwatch-data")
    ] = None,
    http: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", envvar="SPANWATCH_HTTP", help="Default: 127.0.0.1:4318")
    ] = None,
    grpc: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", envvar="SPANWATCH_GRPC", help="Or off. Default: 127.0.0.1:4317")
    ] = None,
    webhook: Annotated[
        list[str] | None, typer.Option(metavar="URL", envvar="SPANWATCH_WEBHOOK", help="Send alerts here as JSON.")
    ] = None,
    slack: Annotated[
        list[str] | None, typer.Option(metavar="URL", envvar="SPANWATCH_SLACK", help="A Slack incoming webhook.")
    ] = None,
    kafka: Kafka = None,
    detector: Detectors = None,
    shadow: Annotated[bool, typer.Option("--shadow", help="Do everything except signal agents.")] = False,
) -> None:
    """Take spans, detect trouble, send alerts and stop bad runs."""
    from spanwatch.settings import load_settings
    from spanwatch.web.server import serve

    def load() -> "Settings":
        server = {"data_dir": data_dir, "http": http, "grpc": grpc}
        settings = load_settings(
            config, server=server, kafka={"bootstrap": kafka}, load=detector, shadow=shadow or None
        )
        return settings.model_copy(update={"alerts": settings.alerts.with_urls(webhook, slack)})

    serve(load, config)
