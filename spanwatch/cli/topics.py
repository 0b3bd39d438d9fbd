"""`spanwatch topics`."""

from typing import Annotated

import typer

from spanwatch.cli._options import Config, Kafka
from spanwatch.errors import UserError

app = typer.Typer()


@app.command()
def topics(
    config: Config = None,
    kafka: Kafka = None,
    create: Annotated[
        bool, typer.Option("--create", help="Create those that are missing, and check the rest.")
    ] = False,
) -> None:
    """Print the commands that set up our Kafka topics and rights, or create the topics."""
    import asyncio

    from spanwatch.settings import load_settings
    from spanwatch.streams.kafka import setup
    from spanwatch.streams.kafka.topics import Topics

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
    for topic in needed.all:
        configs = " ".join(f"--config {key}={value}" for key, value in topic.config.items())
        create_it = f"--create --if-not-exists --topic {topic.name} --partitions {topic.partitions}{replication}"
        print(f"kafka-topics.sh {server} {create_it} {configs}")
    allow = f"kafka-acls.sh {server} --add --allow-principal User:{settings.username or 'spanwatch'} --operation Read"
    print("\n# On a cluster with access control:")
    print(f"{allow} --topic {needed.input} --group {needed.intake_group} --group {needed.stages_group}")
    print(f"{allow} --operation Write --topic {settings.prefix}. --resource-pattern-type prefixed")
    print(f"{allow.removesuffix('Read')}Write --transactional-id {needed.history_writer}")
