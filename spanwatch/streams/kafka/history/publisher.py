"""Writes history's changes to its topic, in Kafka transactions.

So a publication is there whole or not at all, also after compaction. And all control processes share one
transactional id, so the broker refuses a former one as soon as its successor has connected.
"""

import asyncio
from typing import Any

from aiokafka.errors import IllegalOperation, KafkaError, TransactionalIdAuthorizationFailed

from spanwatch.history.replica.replica import Replica
from spanwatch.streams.kafka.history.copy import HistoryCopy
from spanwatch.streams.kafka.outbound import Producer
from spanwatch.streams.kafka.partitions.base import Wiring

TRANSACTION_SECONDS = 600  # the first publication of a carried file may be gigabytes. Brokers allow 900
RETRY_SECONDS = 5
_CODECS = {"uncompressed": None, "gzip": "gzip", "snappy": "snappy", "zstd": "zstd"}  # by a topic's `compression.type`


class Publisher:
    def __init__(self, wiring: Wiring) -> None:
        self._options, self._topics, settings = wiring.options, wiring.topics, wiring.host.settings.kafka
        asked = (settings.topic_config | settings.compacted_topic_config).get("compression.type", "")
        self._codec = _CODECS.get(asked, "lz4")
        self._producer: Any = None
        self.obstacle = (  # why `connect` has not returned
            "Kafka has no transaction coordinator. With fewer than three brokers, "
            "lower their transaction.state.log.replication.factor and transaction.state.log.min.isr"
        )

    async def connect(self) -> None:
        """Once this returns, the topic gets no more from any predecessor."""
        while True:
            self._producer = Producer(
                **self._options,
                transactional_id=self._topics.history_writer,
                transaction_timeout_ms=1000 * TRANSACTION_SECONDS,
                compression_type=self._codec,
            )
            try:
                await self._producer.start()
                return
            except TransactionalIdAuthorizationFailed:
                self.obstacle = f"we lack the right to write as the transactional id {self._topics.history_writer}"
            except KafkaError as error:
                self.obstacle = f"Kafka refuses to start a transaction ({error!r})"
            await self.close()
            await asyncio.sleep(RETRY_SECONDS)

    async def publish(self, copy: HistoryCopy, erased: bool) -> None:
        """After a KafkaError, only a new publisher can go on."""
        producer = self._producer
        offsets: dict[int, int] = {}
        pages = await copy.call(Replica.begin_publication)
        try:
            await producer.begin_transaction()
            while (page := await copy.call(lambda _: next(pages, None), patient=False)) is not None:
                sent = [await producer.send(self._topics.history, value, key, shelf) for shelf, key, value in page]
                offsets |= {each.partition: each.offset + 1 for each in await asyncio.gather(*sent)}
            await producer.commit_transaction()
        except (IllegalOperation, AssertionError) as error:  # aiokafka's words for a transaction that has failed
            raise KafkaError(f"the transaction has failed: {error}") from None
        await copy.call(lambda replica: replica.end_publication(offsets, erased), patient=False)

    async def close(self) -> None:
        if self._producer:
            await self._producer.close()
