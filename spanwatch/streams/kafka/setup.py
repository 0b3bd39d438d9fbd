"""Reaches the cluster, creates and checks the topics, and explains what stands in the way."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka import errors as kafka_errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.client import CoordinationType

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.settings.sections import KafkaSettings
from spanwatch.streams.kafka.client import client_options
from spanwatch.streams.kafka.topics import COMPACTION_LAG, Topic, Topics, configs

log = logging.getLogger(__name__)

_ASK_ADMIN = "`spanwatch topics` prints the topics and rights that an administrator should set up"
_CONFIG_REFUSED = (
    kafka_errors.PolicyViolationError,
    kafka_errors.InvalidConfigurationError,
    kafka_errors.InvalidRequestError,
)
_NO_LIMIT = str(2**63 - 1)


class _LastError(logging.Handler):
    """aiokafka logs why a connection failed, and raises an error that does not say."""

    cause = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.cause = record.getMessage().partition(": ")[2] or record.getMessage()


def _why_closed(settings: KafkaSettings) -> str:
    """A broker hangs up without a word on a client that speaks the wrong protocol, and so does one that is starting."""
    token = ", or it may refuse the OAuth token" if settings.by_token else ""
    return f"it closes the connection. kafka.tls and kafka.sasl may not match this port{token}"


@asynccontextmanager
async def connect(settings: KafkaSettings, wait_seconds: float) -> AsyncIterator[Any]:
    """An admin client, once the cluster answers."""
    last, library = _LastError(logging.WARNING), logging.getLogger("aiokafka")
    library.addHandler(last)
    library.propagate = False  # it logs each retry; we say once that the broker is away
    deadline, said = time.monotonic() + wait_seconds, False
    while True:
        admin = AIOKafkaAdminClient(**client_options(settings))
        try:
            async with asyncio.timeout(max(2.0, min(10.0, deadline - time.monotonic()))):
                await admin.start()
            await admin.describe_cluster()  # aiokafka takes a refused OAuth token for accepted, until it is used
            break
        except (kafka_errors.KafkaError, OSError, ValueError) as error:
            await admin.close()
            cause = last.cause or str(error) or "no answer"
        if any(word in cause for word in ("Authentication", "Sasl", "SSL", "token_url answered 4", "AWS gave no")):
            raise UserError(f"Kafka at {settings.bootstrap} refuses the connection: {cause}")
        if cause.endswith("closed") or "NodeNotReady" in cause or "Broker id None" in cause:
            cause = _why_closed(settings)
        if time.monotonic() > deadline:
            raise UserError(f"cannot reach Kafka at {settings.bootstrap} after {wait_seconds:g} s: {cause}")
        if not said:
            said = True
            log.warning("waiting up to %g s for Kafka at %s: %s", wait_seconds, settings.bootstrap, cause)
        await asyncio.sleep(0.5)
    try:
        yield admin
    finally:
        await admin.close()


async def ensure_topics(admin: Any, settings: KafkaSettings, wanted: list[Topic], create: bool) -> list[Topic]:
    """Returns the topics that it created."""
    # All are listed, because to ask for one by name may create it with the broker's defaults.
    existing = set(await admin.list_topics())
    missing = [topic for topic in wanted if topic.name not in existing]
    if missing and not create:
        names = ", ".join(topic.name for topic in missing)
        raise UserError(f"these topics are missing, or we lack the right to describe them: {names}. {_ASK_ADMIN}")
    await _check(admin, [topic for topic in wanted if topic.name in existing])
    if missing:
        await _create(admin, settings, missing)
        for _ in range(300):
            if {topic.name for topic in missing} <= set(await admin.list_topics()):
                break
            await asyncio.sleep(0.1)
    await _check_compaction(admin, [topic for topic in wanted if topic.is_compacted])
    return missing


async def _create(admin: Any, settings: KafkaSettings, topics: list[Topic]) -> None:
    replication = settings.replication or min(3, len((await admin.describe_cluster())["brokers"]))
    choices = {topic.name: configs(topic, settings) for topic in topics}
    while topics:
        new = [
            NewTopic(topic.name, topic.partitions, replication, topic_configs=choices[topic.name].pop(0))
            for topic in topics
        ]
        refused = set()
        for name, code, message, *_ in (await admin.create_topics(new)).topic_errors:
            error = kafka_errors.for_code(code)
            if error in _CONFIG_REFUSED and choices[name]:
                refused.add(name)
            elif code and error is not kafka_errors.TopicAlreadyExistsError:
                cause = (message or error.__name__).rstrip(".")
                raise UserError(f"cannot create the topic {name}: {cause}. {_ASK_ADMIN}")
        topics = [topic for topic in topics if topic.name in refused]


async def _check_compaction(admin: Any, topics: list[Topic]) -> None:
    asked = dict.fromkeys(("cleanup.policy", COMPACTION_LAG))
    unbounded = []
    resources = [ConfigResource(ConfigResourceType.TOPIC, topic.name, asked) for topic in topics]
    for response in await admin.describe_configs(resources):
        for _, _, _, name, entries in response.resources:
            config = {key: value for key, value, *_ in entries}  # empty if we may not ask
            if config.get("cleanup.policy", "compact") != "compact":
                raise UserError(f"the topic {name} needs cleanup.policy=compact, or Kafka will delete our state")
            if config.get(COMPACTION_LAG) == _NO_LIMIT:
                unbounded.append(name)
    if unbounded:
        log.warning(
            "these topics have no %s, so erased data stays in them until the broker chooses to compact them: %s. %s",
            *(COMPACTION_LAG, ", ".join(sorted(unbounded)), _ASK_ADMIN),
        )


async def _check(admin: Any, topics: list[Topic]) -> None:
    if not topics:
        return
    counts = {t["topic"]: len(t["partitions"]) for t in await admin.describe_topics([topic.name for topic in topics])}
    for topic in topics:
        if topic.exact and counts[topic.name] != topic.partitions:
            raise UserError(
                f"the topic {topic.name} has {counts[topic.name]} partitions and needs {topic.partitions}. "
                "State is kept by partition: set kafka.partitions to what it was, or start afresh under a new prefix"
            )


async def check_rights(admin: Any, topics: Topics) -> None:
    """Without its transactional id a worker could detect, but an upgrade would go on to lose history with a folder."""
    for name, kind, right in (
        (topics.stages_group, CoordinationType.GROUP, "read as the group"),
        (topics.intake_group, CoordinationType.GROUP, "read as the group"),
        (topics.history_writer, CoordinationType.TRANSACTION, "write as the transactional id"),
    ):
        try:
            await admin.find_coordinator(name, kind)
        except (kafka_errors.GroupAuthorizationFailedError, kafka_errors.TransactionalIdAuthorizationFailed) as error:
            raise missing_right(error, right, name) from None
        except kafka_errors.KafkaError:
            pass  # a new cluster has no coordinator yet


async def start_at_latest(admin: Any, settings: KafkaSettings) -> None:
    """A new group reads what comes from now on, even if its first worker dies before it commits."""
    topics = Topics(settings)
    (description,) = await admin.describe_topics([topics.input])
    partitions = [TopicPartition(topics.input, each["partition"]) for each in description["partitions"]]
    options = client_options(settings) | {"group_id": topics.intake_group, "enable_auto_commit": False}
    async with AIOKafkaConsumer(**options) as consumer:
        consumer.assign(partitions)
        try:
            if all([await consumer.committed(partition) is None for partition in partitions]):
                # If another worker has joined meanwhile, this fails, and that worker has done it.
                with suppress(kafka_errors.CommitFailedError, kafka_errors.UnknownMemberIdError):
                    now, ends = repr(clock.now()), await consumer.end_offsets(partitions)
                    await consumer.commit({partition: (end, now) for partition, end in ends.items()})
        except (kafka_errors.TopicAuthorizationFailedError, kafka_errors.GroupAuthorizationFailedError) as error:
            raise missing_right(error, "read") from None


REFUSALS = (
    kafka_errors.TopicAuthorizationFailedError,
    kafka_errors.GroupAuthorizationFailedError,
    kafka_errors.ClusterAuthorizationFailedError,
)


def missing_right(error: Exception, right: str, name: str = "") -> UserError:
    return UserError(
        f"we lack the right to {right} {name or ' '.join(map(str, error.args)) or 'a topic'}. {_ASK_ADMIN}"
    )
