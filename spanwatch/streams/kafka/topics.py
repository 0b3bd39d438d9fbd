"""The topics that spanwatch needs, and the form of their records."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from xxhash import xxh32_intdigest

from spanwatch.common.formats import Format
from spanwatch.control.records import AnyRecord
from spanwatch.detectors.run import Summary
from spanwatch.engine.observation import Observation
from spanwatch.history.replica.tables import SHELVES
from spanwatch.protocol.step import Step
from spanwatch.settings import KafkaSettings
from spanwatch.streams.host import DeadLetter

HOUR_MS = 3_600_000
PEOPLE = -1  # the source of the observations that verdicts make


class Topic(NamedTuple):
    name: str
    partitions: int
    config: dict[str, str]  # what it needs; topic_config.py adds what only helps
    exact: bool = True  # another number of partitions would be wrong


class Topics:
    def __init__(self, settings: KafkaSettings) -> None:
        prefix, group, count = settings.prefix, settings.group or settings.prefix, settings.partitions
        self.partitions = count
        self.intake_group, self.stages_group = f"{group}.intake", f"{group}.stages"
        self.input = settings.input_topic
        self.steps, self.observations = f"{prefix}.steps", f"{prefix}.observations"
        self.findings, self.summaries = f"{prefix}.findings", f"{prefix}.summaries"
        self.signals, self.receipts = f"{prefix}.signals", f"{prefix}.receipts"
        self.commands, self.thresholds = f"{prefix}.commands", f"{prefix}.thresholds"
        self.refusals, self.dead_letters = f"{prefix}.refusals", f"{prefix}.dead_letters"
        self.flags, self.recordings = f"{prefix}.flags", f"{prefix}.recordings"
        self.history, self.carried = f"{prefix}.history", f"{prefix}.history.carried"
        self.feed = f"{prefix}.feed" if settings.feed else None
        self.history_writer = f"{group}.history"  # a transactional id

        def kept(hours: float) -> dict[str, str]:
            # The broker's clock stamps the records, so that an agent's wrong clock is of no account.
            return {"retention.ms": str(int(hours * HOUR_MS)), "message.timestamp.type": "LogAppendTime"}

        usual = kept(settings.retention_hours)
        compact = {"cleanup.policy": "compact"}
        self.all = [
            Topic(self.input, count, usual, exact=False),
            Topic(self.steps, count, usual),
            Topic(state_of(self.steps), count, compact),
            Topic(self.observations, count, usual),
            Topic(state_of(self.observations), count, compact),
            Topic(self.findings, 1, usual),
            Topic(state_of(self.findings), 1, compact),
            Topic(self.summaries, 1, usual, exact=False),
            Topic(self.signals, 1, kept(2), exact=False),
            Topic(self.receipts, 1, usual, exact=False),
            Topic(self.commands, 1, usual),
            Topic(self.thresholds, 1, compact),
            Topic(self.refusals, 1, compact),
            Topic(self.dead_letters, 1, usual),
            Topic(self.flags, 1, kept(2), exact=False),
            Topic(self.recordings, 1, compact | {"message.timestamp.type": "LogAppendTime"}, exact=False),
            Topic(self.history, len(SHELVES), compact),
            Topic(self.carried, 1, usual),
            *([Topic(self.feed, count, usual, exact=False)] if self.feed else []),
        ]

    def partition_of(self, trace_id: str) -> int:
        return xxh32_intdigest(trace_id.encode()) % self.partitions

    def partitions_for(self, record: AnyRecord) -> Sequence[int]:
        """Those of the steps topic that an order, an erasure or a receipt concerns."""
        trace_id = getattr(record, "trace_id", "")
        return [self.partition_of(trace_id)] if trace_id else range(self.partitions)

    def fleet_partition_of(self, agent: str, subject: str) -> int:
        return xxh32_intdigest(f"{agent}\0{subject}".encode()) % self.partitions


def state_of(topic: str) -> str:
    return f"{topic}.state"


class Steps(Struct, array_like=True, gc=False):
    """Steps of the traces of one partition; or what someone has said about them; or a tick, which says that all
    input up to that time is ahead of it."""

    steps: list[Step]
    sent: float  # 0 for steps from our own ports, which nothing can overtake
    tick: float = 0.0
    said: AnyRecord | None = None  # an agent's receipt, or the copy of a record on the commands topic
    commands_offset: int = -1  # of that record
    outage: tuple[float, float] | None = None  # a worker could not hear between these times


class Observations(Struct, array_like=True, gc=False):
    source: int  # the steps partition, or PEOPLE
    observations: list[Observation]
    tick: float = 0.0
    outage: tuple[float, float] | None = None


STEPS: Format[Steps] = Format("a steps record", Steps)
OBSERVATIONS: Format[Observations] = Format("an observations record", Observations)
RECORDS: Format[list[AnyRecord]] = Format("a findings record", list[AnyRecord])
SUMMARIES: Format[tuple[list[Summary], list[AnyRecord]]] = Format(
    "a summaries record", tuple[list[Summary], list[AnyRecord]]
)
THRESHOLD: Format[Any] = Format("a threshold", Any)
DEAD_LETTER: Format[DeadLetter] = Format("a dead letter", DeadLetter)
