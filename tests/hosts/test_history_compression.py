"""History is written with the codec that the settings ask for."""

import asyncio

import pytest

from spanwatch.settings import KafkaSettings
from spanwatch.streams.kafka.setup import connect, ensure_topics
from spanwatch.streams.kafka.topics import Topics
from tests.support.samples import healthy
from tests.support.waiting import until

ATTRIBUTES = 22  # the byte of a batch whose lowest bits name its codec
CODEC_BITS, CONTROL_BIT = 0x07, 0x20


@pytest.mark.parametrize(("codec", "number"), [("zstd", 4), pytest.param("uncompressed", 0, marks=pytest.mark.slow)])
def test_history_follows_the_compression_setting(serve, kafka, prefix, tmp_path_factory, codec, number):
    """The topic exists with no such setting, so the broker stores each batch as it was sent."""
    settings = KafkaSettings(bootstrap=kafka, prefix=prefix, input_topic=f"{prefix}.in", partitions=3)

    async def create_topics() -> None:
        async with connect(settings, 60) as admin:
            await ensure_topics(admin, settings, Topics(settings).all, create=True)

    asyncio.run(create_topics())
    server = serve("--kafka", kafka, config=f'kafka.topic_config."compression.type" = "{codec}"')
    server.send(healthy().protobuf())

    def codecs() -> set[int]:
        logs = tmp_path_factory.getbasetemp().glob(f"kafka*/**/{prefix}.history-*/*.log")
        firsts = [data[ATTRIBUTES] for log in logs if len(data := log.read_bytes()) > ATTRIBUTES]
        return {each & CODEC_BITS for each in firsts if not each & CONTROL_BIT}

    assert until(codecs, 120) == {number}
