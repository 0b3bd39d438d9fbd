"""The commands that set a server up, run it, and say what it could not read."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanwatch.cli.client import get
from spanwatch.cli.options import DEFAULT_SERVER, Config, Detectors, Server, Slacks, Webhooks
from spanwatch.cli.output import moment, print_words, warn
from spanwatch.common.errors import UserError

if TYPE_CHECKING:
    from spanwatch.settings import Settings

app = typer.Typer()

Kafka = Annotated[str | None, typer.Option(metavar="BOOTSTRAP", envvar="SPANWATCH_KAFKA", help="Brokers: HOST:PORT.")]


@app.command()
def demo(
    stay: Annotated[bool, typer.Option("--stay", help="Stay up afterwards, with traffic for the console.")] = False,
    http: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where the server listens. Default: a free loopback port.")
    ] = None,
) -> None:
    """Watch scripted agents go wrong, and see the alerts and a kill. It needs no key, broker or network."""
    from spanwatch.demo.show import present

    present(stay, http)


@app.command()
def serve(
    config: Config = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", envvar="SPANWATCH_DATA_DIR", help="For state and history. Default: ./spanwatch-data"
        ),
    ] = None,
    http: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", envvar="SPANWATCH_HTTP", help="For OTLP/HTTP and the console. Default: 127.0.0.1:4318"
        ),
    ] = None,
    grpc: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", envvar="SPANWATCH_GRPC", help="For OTLP/gRPC, or off. Default: 127.0.0.1:4317"
        ),
    ] = None,
    webhook: Webhooks = None,
    slack: Slacks = None,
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


@app.command()
def check(
    file: Annotated[Path | None, typer.Argument(help="The same as --config.")] = None,
    config: Config = None,
    detector: Detectors = None,
    webhooks: Webhooks = None,
    slacks: Slacks = None,
) -> None:
    """Validate the settings, and load the detectors that they name."""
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
    print(f"destinations: {', '.join(alerts.destinations) or 'none'}")


@app.command()
def topics(
    config: Config = None,
    kafka: Kafka = None,
    create: Annotated[bool, typer.Option("--create", help="Create the missing ones, and check the rest.")] = False,
) -> None:
    """Print the commands that set up our Kafka topics and rights, or create the topics."""
    import asyncio

    from spanwatch.settings import load_settings
    from spanwatch.streams.kafka import setup
    from spanwatch.streams.kafka.topics import Topics, configs

    settings = load_settings(config, kafka={"bootstrap": kafka}).kafka
    needed = Topics(settings)

    async def create_missing() -> None:
        async with setup.connect(settings, min(settings.wait_seconds, 10)) as admin:
            created = await setup.ensure_topics(admin, settings, needed.all, create=True)
        for topic in needed.all:
            print(f"{topic.name}: {'created' if topic in created else 'exists'}")

    if create:
        if not settings.bootstrap:
            raise UserError("--create needs --kafka HOST:PORT")
        asyncio.run(create_missing())
        return
    server = f"--bootstrap-server {settings.bootstrap or 'HOST:PORT'}"
    replication = f" --replication-factor {settings.replication}" if settings.replication else ""
    advisable = []
    for topic in needed.all:
        choices = configs(topic, settings)
        least = " ".join(f"--config {key}={value}" for key, value in choices[-1].items())
        create_it = f"--create --if-not-exists --topic {topic.name} --partitions {topic.partitions}{replication}"
        print(f"kafka-topics.sh {server} {create_it} {least}")
        if more := ",".join(f"{key}={value}" for key, value in choices[0].items() if key not in choices[-1]):
            advisable.append(f"kafka-configs.sh {server} --alter --topic {topic.name} --add-config {more}")
    print("\n# Where the cluster allows it, so that old and erased data goes on time:", *advisable, sep="\n")
    allow = f"kafka-acls.sh {server} --add --allow-principal User:{settings.username or 'spanwatch'} --operation Read"
    print("\n# On a cluster with access control:")
    print(f"{allow} --topic {needed.input} --group {needed.intake_group} --group {needed.stages_group}")
    print(f"{allow} --operation Write --topic {settings.prefix}. --resource-pattern-type prefixed")
    print(f"{allow.removesuffix('Read')}Write --transactional-id {needed.history_writer}")


@app.command()
def dead_letters(server: Server = DEFAULT_SERVER) -> None:
    """List the latest requests, records and spans that could not be read."""
    letters = get(server, "/api/dead-letters")
    rows = [[moment(each["time"]), each["source"], each["position"], each["reason"]] for each in letters]
    print_words(["time", "source", "where", "why"], rows, "Nothing has been set aside.")
