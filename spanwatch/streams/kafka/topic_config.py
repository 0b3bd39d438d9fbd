"""What to ask of a cluster for a topic. Managed clusters refuse much, so what only helps is given up step by step."""

from spanwatch.settings import KafkaSettings
from spanwatch.streams.kafka.topics import HOUR_MS, Topic, state_of

COMPACTION_LAG = "max.compaction.lag.ms"
_SEGMENT_BYTES = 50 * 2**20  # the least that Confluent Cloud allows
_COMPACTION_MS = (6 * HOUR_MS, 7 * 24 * HOUR_MS)
_STATE_COMPACTION_MS = 60_000  # checkpoints replace one another quickly, and a takeover reads all that is left
_SEGMENTS_KEPT = 4


def configs(topic: Topic, settings: KafkaSettings) -> list[dict[str, str]]:
    """The best first. The last has only what spanwatch cannot work without, and what the user has set."""
    own = settings.topic_config | (settings.compacted_topic_config if is_compacted(topic) else {})
    choices: list[dict[str, str]] = []
    for helpful in (*_helpful(topic), {}):
        config = {key: value for key, value in (helpful | topic.config | own).items() if value}
        if config not in choices:
            choices.append(config)
    return choices


def is_compacted(topic: Topic) -> bool:
    return topic.config.get("cleanup.policy") == "compact"


def _helpful(topic: Topic) -> list[dict[str, str]]:
    """Kafka leaves alone the segment that it is writing, which by default lasts for a week or a gigabyte."""
    if is_compacted(topic):
        lags = (_STATE_COMPACTION_MS, *_COMPACTION_MS) if topic.name.endswith(state_of("")) else _COMPACTION_MS
        return [{"segment.bytes": str(_SEGMENT_BYTES), COMPACTION_LAG: str(lag)} for lag in lags]
    segment_ms = int(topic.config["retention.ms"]) // _SEGMENTS_KEPT
    return [{"segment.ms": str(ms)} for ms in (segment_ms, max(segment_ms, 24 * HOUR_MS))]
