"""The topics that spanwatch needs, and what to ask of a cluster for each."""

from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh32_intdigest

from spanwatch.control.records import AnyRecord
from spanwatch.history.replica.tables import SHELVES
from spanwatch.settings.sections import KafkaSettings

HOUR_MS = 3_600_000
COMPACTION_LAG = "max.compaction.lag.ms"
_SEGMENT_BYTES = 50 * 2**20  # the least that Confluent Cloud allows
_COMPACTION_MS = (6 * HOUR_MS, 7 * 24 * HOUR_MS)
_STATE_COMPACTION_MS = 60_000  # checkpoints replace one another quickly, and a takeover reads all that is left
_SEGMENTS_KEPT = 4


class Topic(NamedTuple):
    name: str
    partitions: int
    config: dict[str, str]  # what it needs; `configs` adds what only helps
    exact: bool = True  # another number of partitions would be wrong

    @property
    def is_compacted(self) -> bool:
        return self.config.get("cleanup.policy") == "compact"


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


def configs(topic: Topic, settings: KafkaSettings) -> list[dict[str, str]]:
    """The best first, since managed clusters refuse much. The last has only what is needed, and what the user set."""
    own = settings.topic_config | (settings.compacted_topic_config if topic.is_compacted else {})
    choices: list[dict[str, str]] = []
    for helpful in (*_helpful(topic), {}):
        config = {key: value for key, value in (helpful | topic.config | own).items() if value}
        if config not in choices:
            choices.append(config)
    return choices


def _helpful(topic: Topic) -> list[dict[str, str]]:
    """Kafka leaves alone the segment that it is writing, which by default lasts for a week or a gigabyte."""
    if topic.is_compacted:
        lags = (_STATE_COMPACTION_MS, *_COMPACTION_MS) if topic.name.endswith(state_of("")) else _COMPACTION_MS
        return [{"segment.bytes": str(_SEGMENT_BYTES), COMPACTION_LAG: str(lag)} for lag in lags]
    segment_ms = int(topic.config["retention.ms"]) // _SEGMENTS_KEPT
    return [{"segment.ms": str(ms)} for ms in (segment_ms, max(segment_ms, 24 * HOUR_MS))]
