"""Runs and records that many tests need."""

import asyncio
import gzip
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from spanwatch.testing import Trace

DATA = Path(__file__).parents[1] / "data"


def looping(agent: str = "shop-agent", turns: int = 8, **options: Any) -> Trace:
    trace = Trace(agent, **options)
    for _ in range(turns):
        trace.turn("search", {"q": "refund"}, "Refunds within 30 days.")
    return trace


def healthy(agent: str = "shop-agent", **options: Any) -> Trace:
    return Trace(agent, **options).turn("get_order", {"id": 7}, "order 7, shipped").answer().end()


def capture(name: str) -> tuple[str, list[bytes]]:
    """A real Pydantic AI run: its trace id, and one OTLP/JSON request for each span. The root is the last."""
    lines = gzip.decompress((DATA / "pydantic_ai" / f"{name}.otlp.jsonl.gz").read_bytes()).splitlines()
    return json.loads(lines[0])["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["traceId"], lines


def produce(
    bootstrap: str, topic: str, values: Iterable[bytes], timestamp: float | None = None, **options: Any
) -> None:
    """Unkeyed, each to a partition of chance, as the Collector writes them."""

    async def write() -> None:
        async with AIOKafkaProducer(bootstrap_servers=bootstrap, **options) as producer:
            partitions, rng = sorted(await producer.partitions_for(topic)), random.Random(1)
            stamp = timestamp and int(timestamp * 1000)
            await asyncio.gather(
                *[await producer.send(topic, value, None, rng.choice(partitions), stamp) for value in values]
            )

    asyncio.run(write())


def consume(bootstrap: str, topic: str) -> list[Any]:
    """All the records that a topic has now."""

    async def read() -> list[Any]:
        records: list[Any] = []
        async with AIOKafkaConsumer(topic, bootstrap_servers=bootstrap, auto_offset_reset="earliest") as consumer:
            for partition, end in (await consumer.end_offsets(list(consumer.assignment()))).items():
                while await consumer.position(partition) < end:
                    records += (await consumer.getmany(partition, timeout_ms=500)).get(partition, [])
        return records

    return asyncio.run(read())
