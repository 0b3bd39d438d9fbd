"""What the agent library costs the agent: python -m benchmarks.agent"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Tracer

from benchmarks.kill_latency import running_server
from benchmarks.table import Table, at_most
from spanwatch.agent import Budget, connect

SPANS_A_RUN = 20
CALL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search_orders"}
RESULT = "Order 1042 was sent on Tuesday, and the carrier expects to deliver it within three days. " * 22
IMPORT = """
import time, opentelemetry.sdk.trace.export
start = time.perf_counter()
from spanwatch.agent import connect
print(time.perf_counter() - start)
"""


class Cost(NamedTuple):
    thread_us: float  # CPU a span on the agent's thread beyond the SDK's own, with a share of watch.run()
    background_us: float  # CPU a span on the library's threads
    import_ms: float  # beyond the SDK


def measure(runs: int = 200, repeats: int = 5) -> Cost:
    """Each run is 19 tool calls with 2 kB results and its root, sent to a real server."""
    bare, provider = TracerProvider().get_tracer("bench"), TracerProvider()
    tracer, thread, background = provider.get_tracer("bench"), [], []
    with running_server() as server, connect(server.url, service="bench", provider=provider) as watch:
        watch.ready(30)
        for _ in range(repeats):
            start = time.thread_time()
            for _ in range(runs):
                with bare.start_as_current_span("run"):
                    _calls(bare)
            sdk = time.thread_time() - start
            start, whole = time.thread_time(), time.process_time()
            for _ in range(runs):
                with watch.run("run", session="s", user="u", tenant="t", budget=Budget(usd=5)):
                    _calls(tracer)
            own = time.thread_time() - start
            if not watch.flush(60) or watch.stats.dropped:
                raise RuntimeError("the server did not get every span")
            thread.append(own - sdk)
            background.append(time.process_time() - whole - own)
    each = 1e6 / (runs * SPANS_A_RUN)
    return Cost(statistics.median(thread) * each, statistics.median(background) * each, _import_seconds(repeats) * 1e3)


def _import_seconds(repeats: int) -> float:
    """With compiled bytecode, as an installed package has: the first try writes it, and does not count."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", IMPORT]
        return min([float(subprocess.check_output(command, env=environment)) for _ in range(1 + repeats)][1:])


def _calls(tracer: Tracer) -> None:
    for page in range(SPANS_A_RUN - 1):
        with tracer.start_as_current_span("execute_tool search_orders", attributes=CALL) as span:
            span.set_attribute("gen_ai.tool.call.arguments", json.dumps({"page": page}))
            span.set_attribute("gen_ai.tool.call.result", f"Page {page}. {RESULT}")


def report(cost: Cost) -> None:
    table = Table("The agent library", "", "measured", "target")
    table.row("CPU a span, agent's thread", f"{cost.thread_us:.0f} µs", at_most(cost.thread_us, 100, " µs"))
    table.row("CPU a span, library's threads", f"{cost.background_us:.0f} µs", "")
    table.row("import, beyond the SDK", f"{cost.import_ms:.0f} ms", at_most(cost.import_ms, 150, " ms"))


if __name__ == "__main__":
    report(measure())
