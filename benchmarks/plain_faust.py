"""The second baseline: a plain Faust app that decodes each record and writes to one table.

python -m benchmarks.plain_faust BOOTSTRAP TOPIC METRICS_PORT FOLDER
"""

import asyncio
import sys

import faust
from prometheus_client import Gauge, start_http_server

from benchmarks.decode import plain_decode


async def main(bootstrap: str, topic: str, port: str, folder: str) -> None:
    app = faust.App(topic + "-app", broker=f"kafka://{bootstrap}", store="memory://", web_enabled=False, datadir=folder)
    counts = app.Table("counts", default=int, partitions=1, key_type=str, value_type=int)
    seen = 0

    @app.agent(app.topic(topic, value_serializer="raw", partitions=1))
    async def count(records: faust.StreamT[bytes]) -> None:
        nonlocal seen
        async for record in records:
            for trace_id, _ in plain_decode(record):
                counts[trace_id.hex()] += 1
                seen += 1

    # Read only when scraped, so that the baseline pays nothing a span for being watched.
    Gauge("spans", "Spans counted").set_function(lambda: seen)
    start_http_server(int(port), "127.0.0.1")
    await app.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
