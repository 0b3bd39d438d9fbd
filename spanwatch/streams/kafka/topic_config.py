"""What to ask of a cluster for a topic. Managed clusters refuse much, so what only helps is given up step by step."""

from spanwatch.settings import KafkaSettings
from spanwatch.streams.kafka.topics import HOUR_MS, Topic

COMPACTION_LAG = "max.compaction.lag.ms"
_SEGMENT_BYTES = 50 * 2**20  # the least that Confluent Cloud allows
_COMPACTION_HOURS = (6, 7 * 24)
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
        return [
            {"segment.bytes": str(_SEGMENT_BYTES), COMPACTION_LAG: str(hours * HOUR_MS)} for hours in _COMPACTION_HOURS
        ]
    segment_ms = int(topic.config["retention.ms"]) // _SEGMENTS_KEPT
    return [{"segment.ms": str(ms)} for ms in (segment_ms, max(segment_ms, 24 * HOUR_MS))]
