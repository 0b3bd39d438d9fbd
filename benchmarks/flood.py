"""An agent's kills, while another sender floods the server with the largest requests: python -m benchmarks.flood"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import c_double

from benchmarks import loads, senders
from benchmarks.kill_latency import either_server, time_kills
from benchmarks.loads import Request
from benchmarks.table import Table, at_most
from spanwatch.settings.sections import Limits
from spanwatch.testing import Trace
from tests.support.server import Server
from tests.support.waiting import until

TARGET_MS = 500
LARGEST = Limits().request_bytes
CONNECTIONS = 2  # so that the next request is always waiting
MARK = bytes.fromhex("f100d5f100d5f100")  # begins each trace id, and is replaced so that no span comes twice


def small_spans(size: int) -> Request:
    return next(loads.generated("flood", 400).requests(400))


def prompts(size: int) -> Request:
    """A question about a spreadsheet, which the answer check must search."""
    chance = random.Random(1)
    rows = [
        f"2026-03-{1 + n % 28:02},ORD-{chance.randrange(10**7)},{chance.random() * 999:.2f}" for n in range(size // 34)
    ]

    def message(role: str, text: str) -> str:
        return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}], "finish_reason": "stop"}])

    attributes = {
        "gen_ai.input.messages": message("user", "\n".join([*rows, "Where is ORD-7?"])),
        "gen_ai.output.messages": message("assistant", "I couldn't find ORD-7. The nearest is $1,234.56."),
    }
    return Trace("flood").model(finish="stop", attributes=attributes).end().request()


# By name: what is repeated to fill a request, given the bytes that it may take.
SHAPES: dict[str, Callable[[int], Request]] = {
    "small": small_spans,
    "prompts": lambda size: prompts(min(size, 600_000)),
    "one-prompt": prompts,
}


def filled(shape: str, as_json: bool, size: int) -> tuple[bytes, int]:
    """A request of nearly `size` bytes, and its number of spans."""
    request = SHAPES[shape](size)
    spans = list(loads.spans_in(request))
    for span in spans:
        span.trace_id = MARK + bytes(4) + span.trace_id[:4]
    opening, closing = (b'{"resourceSpans":[', b"]}") if as_json else (b"", b"")
    part = loads.as_json(request)[len(opening) : -len(closing)] if as_json else request.SerializeToString()
    copies = max(1, (size - len(opening + closing)) // (len(part) + 1))
    parts = [_replaced(part, MARK + bytes(4), MARK + copy.to_bytes(4), as_json) for copy in range(copies)]
    return opening + (b"," if as_json else b"").join(parts) + closing, copies * len(spans)


def _replaced(body: bytes, old: bytes, new: bytes, as_json: bool) -> bytes:
    return body.replace(old.hex().encode(), new.hex().encode()) if as_json else body.replace(old, new)


def _flood(url: str, shape: str, as_json: bool, size: int, rate: c_double) -> None:
    os.nice(5)  # it stands for another machine
    body, spans = filled(shape, as_json, size)
    began, sent = time.monotonic(), itertools.count(1)

    def bodies() -> Iterator[bytes]:
        while True:
            yield _replaced(body, MARK, random.randbytes(len(MARK)), as_json)
            rate.value = next(sent) * spans / (time.monotonic() - began)

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(lambda _: senders.by_http(url, bodies()), range(CONNECTIONS)))


@contextmanager
def flooded(server: Server, shape: str, as_json: bool, size: int) -> Iterator[c_double]:
    spawn = multiprocessing.get_context("spawn")
    rate = spawn.RawValue(c_double, 0.0)
    sender = spawn.Process(target=_flood, args=(server.url, shape, as_json, size, rate), daemon=True)
    sender.start()
    try:
        until(lambda: rate.value, 600, "the first large request to be taken")
        yield rate
        if not sender.is_alive():
            raise RuntimeError("the flood has ended early")
    finally:
        sender.terminate()
        sender.join()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.flood", description=__doc__)
    parser.add_argument("--host", choices=["embedded", "kafka"], help="by default both")
    parser.add_argument("--shape", choices=SHAPES, help="what fills the requests; by default each in turn")
    parser.add_argument("--encoding", choices=["protobuf", "json"], help="by default both")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--bytes", type=int, default=LARGEST, help="of a request")
    options = parser.parse_args()
    columns = "Host", "Flood", "Its spans a second", "Kills", "P50", "P99", "Most", "P99's target"
    table = Table(f"Kill latency beside requests of {options.bytes / 2**20:.0f} MiB", *columns)
    for host, shape, encoding in itertools.product(
        [options.host] if options.host else ["embedded", "kafka"],
        [options.shape] if options.shape else SHAPES,
        [options.encoding] if options.encoding else ["protobuf", "json"],
    ):
        with either_server(host == "kafka") as (server, _):
            flood = flooded(server, shape, encoding == "json", options.bytes)
            one = time_kills(host, server.url, server, options.kills, 10, flood, 0)
        times = (f"{ms:.0f} ms" for ms in (one.p50_ms, one.p99_ms, one.max_ms))
        target = at_most(one.p99_ms, TARGET_MS, " ms")
        table.row(host, f"{shape}, {encoding}", f"{one.background:,.1f}", str(one.kills), *times, target)


if __name__ == "__main__":
    main()
