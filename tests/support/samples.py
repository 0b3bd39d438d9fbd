"""Runs and records that many tests need."""

import asyncio
import base64
import gzip
import json
import random
import re
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import grpc
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from google.protobuf.json_format import Parse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spanwatch.testing import Trace
from spanwatch.testing.trace import SpanDraft

DATA = Path(__file__).parents[1] / "data"


def looping(
    agent: str = "shop-agent", turns: int = 8, result: object = ("Refunds within 30 days.",), **options: Any
) -> Trace:
    trace = Trace(agent, **options)
    for _ in range(turns):
        trace.turn("search", {"q": "refund"}, result)
    return trace


def healthy(agent: str = "shop-agent", **options: Any) -> Trace:
    return Trace(agent, **options).turn("get_order", {"id": 7}, "order 7, shipped").answer().end()


def capture(name: str) -> tuple[str, list[bytes]]:
    """A real Pydantic AI run: its trace id, and one OTLP/JSON request for each span. The root is the last."""
    lines = gzip.decompress((DATA / "pydantic_ai" / f"{name}.otlp.jsonl.gz").read_bytes()).splitlines()
    return json.loads(lines[0])["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["traceId"], lines


def protobuf_of(line: bytes) -> bytes:
    """OTLP/JSON has its ids in hex, where protobuf's JSON has base64."""
    ids = rb'("(?:traceId|spanId|parentSpanId)": ?")([0-9a-f]+)'
    text = re.sub(ids, lambda match: match[1] + base64.b64encode(bytes.fromhex(match[2].decode())), line)
    return Parse(text, ExportTraceServiceRequest()).SerializeToString()


def export(address: str, request: bytes, token: str = "", trust: bytes | None = None, **options: Any) -> None:
    """OTLP over gRPC."""
    channel = (
        grpc.secure_channel(address, grpc.ssl_channel_credentials(trust)) if trust else grpc.insecure_channel(address)
    )
    with channel:
        call = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        call(request, timeout=60, metadata=[("authorization", f"Bearer {token}")], **options)


def produce(
    bootstrap: str, topic: str, values: Sequence[bytes], timestamp: float | None = None, **options: Any
) -> None:
    """Unkeyed, each to a partition of chance, as the Collector writes them."""

    async def write() -> None:
        async with AsyncExitStack() as stack:
            producer = AIOKafkaProducer(bootstrap_servers=bootstrap, **options)
            stack.push_async_callback(producer.stop)  # even if it cannot start, or it logs an error in a later test
            await producer.start()
            partitions, rng = sorted(await producer.partitions_for(topic)), random.Random(values[0])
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


def accepted(attributes: dict[str, str], start: float | None = None) -> Trace:
    """A request that was answered with 202: its plain root has ended, and the work has yet to begin."""
    trace = Trace(start=start).wait(0.05)
    trace.spans.append(SpanDraft(trace.root_id, "", "POST /jobs", 0, trace.elapsed, attributes, False))
    return trace
