"""Clients that send ready-made requests as fast as they are taken, or at a steady rate."""

import asyncio
import http.client
import itertools
import time
from collections.abc import Callable, Iterable
from contextlib import closing

import grpc
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

PATIENCE = 120  # seconds that one request may go on being refused


def by_http(url: str, bodies: Iterable[bytes]) -> None:
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE)) as connection:

        def taken(body: bytes) -> bool:
            kind = "application/json" if body.startswith(b"{") else "application/x-protobuf"
            connection.request("POST", "/v1/traces", body, {"Content-Type": kind})
            answer = connection.getresponse()
            text = answer.read()
            if answer.status not in (200, 503):
                raise RuntimeError(f"the server answered {answer.status}: {text!r}")
            return answer.status == 200

        _insist(taken, bodies)


async def steadily(
    address: str, bodies: Iterable[bytes], a_second: float, connections: int, progress: Callable[[int, float], None]
) -> None:
    """So many requests a second, on connections that take turns. `progress` gets those taken, and the seconds."""
    head = f"POST /v1/traces HTTP/1.1\r\nHost: {address}\r\nContent-Type: application/x-protobuf\r\n".encode()
    start, queue, taken = time.monotonic(), enumerate(bodies, 1), itertools.count(1)

    async def send() -> None:
        reader, writer = await asyncio.open_connection(*address.split(":"))
        for number, body in queue:
            await asyncio.sleep(start + number / a_second - time.monotonic())
            writer.write(b"%sContent-Length: %d\r\n\r\n%s" % (head, len(body), body))
            answer = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(answer.partition(b"Content-Length:")[2].split()[0]))
            if answer.startswith(b"HTTP/1.1 200"):
                progress(next(taken), time.monotonic() - start)
            elif not answer.startswith(b"HTTP/1.1 503"):
                raise RuntimeError(f"the server answered {answer!r}")

    await asyncio.gather(*(send() for _ in range(connections)))


def by_grpc(address: str, bodies: Iterable[bytes]) -> None:
    with grpc.insecure_channel(address) as channel:
        export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")

        def taken(body: bytes) -> bool:
            try:
                export(body, timeout=PATIENCE)
            except grpc.RpcError as error:
                if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED):
                    raise
                return False
            return True

        _insist(taken, bodies)


def by_kafka(bootstrap: str, topic: str, bodies: Iterable[bytes]) -> None:
    """Without keys, as the Collector writes."""

    async def produce() -> None:
        async with AIOKafkaProducer(bootstrap_servers=bootstrap, max_batch_size=1 << 18, linger_ms=5) as producer:
            await asyncio.gather(*[await producer.send(topic, body) for body in bodies])

    asyncio.run(produce())


def create_topic(bootstrap: str, topic: str) -> None:
    async def create() -> None:
        admin = AIOKafkaAdminClient(bootstrap_servers=bootstrap)
        await admin.start()
        try:
            await admin.create_topics([NewTopic(topic, 1, 1)])
        finally:
            await admin.close()

    asyncio.run(create())


def _insist(taken: Callable[[bytes], bool], bodies: Iterable[bytes]) -> None:
    for body in bodies:
        deadline = time.monotonic() + PATIENCE
        while not taken(body):
            if time.monotonic() > deadline:
                raise RuntimeError(f"the server has refused a request for {PATIENCE} s")
            time.sleep(0.5)
