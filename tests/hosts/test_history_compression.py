"""History is written with the codec that the settings ask for."""

import asyncio
import struct
from collections.abc import Iterator

from spanwatch.settings.sections import KafkaSettings
from spanwatch.streams.kafka.setup import connect, ensure_topics
from spanwatch.streams.kafka.topics import Topics
from tests.support.samples import healthy
from tests.support.waiting import until

BATCH = struct.Struct(">qi9xh")  # its offset, the length of the rest, and its attributes
LENGTH_ENDS, CODEC_BITS, ZSTD = 12, 0x07, 4


def codecs_in(log: bytes) -> Iterator[int]:
    at = 0
    while at + BATCH.size <= len(log):
        _, length, attributes = BATCH.unpack_from(log, at)
        yield attributes & CODEC_BITS
        at += LENGTH_ENDS + length


def test_history_follows_the_compression_setting(serve, kafka, prefix, tmp_path_factory):
    """The topic exists with no such setting, so the broker stores each batch as it was sent."""
    settings = KafkaSettings(bootstrap=kafka, prefix=prefix, input_topic=f"{prefix}.in", partitions=3)

    async def create_topics() -> None:
        async with connect(settings, 60) as admin:
            await ensure_topics(admin, settings, Topics(settings).all, create=True)

    asyncio.run(create_topics())
    server = serve("--kafka", kafka, config='kafka.topic_config."compression.type" = "zstd"')
    server.send(healthy().protobuf())

    def codecs() -> set[int]:
        logs = tmp_path_factory.getbasetemp().glob(f"kafka*/**/{prefix}.history-*/*.log")
        return {codec for log in logs for codec in codecs_in(log.read_bytes()) if codec}  # small batches have none

    assert until(codecs, 120) == {ZSTD}
