"""How far, in arrival time, all workers together have read the input."""

import time
from typing import Any

from aiokafka import TopicPartition

from spanwatch.streams.kafka.topics import Topics


async def watermark(admin: Any, consumer: Any, topics: Topics) -> float:
    """Every span that arrived before the result is on the steps topic. Raises KafkaError if the cluster is away."""
    now = time.time()
    (description,) = await admin.describe_topics([topics.input])
    partitions = [TopicPartition(topics.input, each["partition"]) for each in description["partitions"]]
    ends = await consumer.end_offsets(partitions)
    committed = await admin.list_consumer_group_offsets(topics.intake_group, partitions=partitions)
    for partition, end in ends.items():
        offset, arrival = committed.get(partition, (0, ""))
        if max(offset, 0) < end:
            # Each commit carries the arrival time of its last record, unless a person has moved the group.
            now = min(now, float(arrival) if arrival.replace(".", "", 1).isdecimal() else 0.0)
    return now
