"""`spanwatch topics`."""

from typing import Annotated

import typer

from spanwatch.cli._options import Config, Kafka
from spanwatch.common.errors import UserError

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
    from spanwatch.streams.kafka.topic_config import configs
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
