"""What recording costs an agent, in time and in memory: python -m benchmarks.recording"""

import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import psutil
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Tracer

from benchmarks.agent import CALL, RESULT
from benchmarks.kill_latency import running_server
from benchmarks.table import Table, at_most
from spanwatch.agent import RecordOptions, Watch, connect

TURNS_A_RUN = 10
WINDOW = 40  # the latest messages, which a prompt holds beside the task
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o-mini"}
RECORD = RecordOptions(exit_wait=0)


class RecordingCost(NamedTuple):
    thread_us: float  # more CPU a span on the agent's thread than without recording
    background_us: float  # and on the library's threads


def work(watch: Watch, tracer: Tracer, number: int, turns: int, after_turn: Callable[[], None] = lambda: None) -> None:
    """One healthy run. Each turn is a model call with its history, and a tool call with a 2 kB result of its own."""
    task, history = {"role": "user", "content": f"Summarize the orders of shop {number}."}, []
    with watch.run(user=f"user {number}"):
        for page in range(turns):
            arguments, result = json.dumps({"page": page}), f"Page {page} of shop {number}. {RESULT}"
            call = {"id": f"call_{page}", "function": {"name": "search_orders", "arguments": arguments}}
            reply = {"role": "assistant", "tool_calls": [call]}
            with tracer.start_as_current_span("chat", attributes=CHAT) as span:
                span.set_attribute("gen_ai.input.messages", json.dumps([task, *history]))
                span.set_attribute("gen_ai.output.messages", json.dumps([reply]))
            with tracer.start_as_current_span("execute_tool search_orders", attributes=CALL) as span:
                span.set_attributes({"gen_ai.tool.call.arguments": arguments, "gen_ai.tool.call.result": result})
            history = [*history, reply, {"role": "tool", "tool_call_id": call["id"], "content": result}][-WINDOW:]
            after_turn()


def measure_time(url: str, runs: int = 50, repeats: int = 15) -> RecordingCost:
    """With and without recording in turn, since the difference is small beside a machine's changes of pace."""
    providers = TracerProvider(), TracerProvider()
    with (
        connect(url, service="bench", provider=providers[0]) as plain,
        connect(url, service="bench", provider=providers[1], record=RECORD) as recording,
    ):

        def seconds(watch: Watch, provider: TracerProvider) -> tuple[float, float]:
            tracer, start, whole = provider.get_tracer("bench"), time.thread_time(), time.process_time()
            for number in range(runs):
                work(watch, tracer, number, TURNS_A_RUN)
            own = time.thread_time() - start
            _flush(watch)
            return own, time.process_time() - whole - own

        pairs = [(seconds(plain, providers[0]), seconds(recording, providers[1])) for _ in range(repeats)]
    each = 1e6 / (runs * (2 * TURNS_A_RUN + 1))
    return RecordingCost(*(statistics.median(on[at] - off[at] for off, on in pairs) * each for at in (0, 1)))


def measure_memory(url: str, runs: int, turns: int, record: bool) -> list[float]:
    """The growth of a new process's resident memory, in MB, after half of the work and after all of it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_growth, url, runs, turns, record).result()


def _growth(url: str, runs: int, turns: int, record: bool) -> list[float]:
    provider, sizes, done = TracerProvider(), [], 0
    tracer = provider.get_tracer("bench")
    with connect(url, service="bench", provider=provider, record=record and RECORD) as watch:
        work(watch, tracer, -1, 2)
        _flush(watch)
        before = psutil.Process().memory_info().rss

        def after_turn() -> None:
            nonlocal done
            done += 1
            if done % 50 == 0:  # a real agent waits for its model, so spans do not pile up
                _flush(watch)
            if done % (runs * turns // 2) == 0:
                sizes.append((psutil.Process().memory_info().rss - before) / 2**20)

        for number in range(runs):
            work(watch, tracer, number, turns, after_turn)
    return sizes


def _flush(watch: Watch) -> None:
    if not watch.flush(120) or watch.stats.dropped:
        raise RuntimeError("the server did not get every span")


def main(size: int = 10_000, repeats: int = 15) -> None:
    with running_server() as server:
        cost = measure_time(server.url, repeats=repeats)
        table = Table("Recording", "", "measured", "target")
        table.row("more CPU a span, agent's thread", f"{cost.thread_us:.0f} µs", at_most(cost.thread_us, 30, " µs"))
        table.row("more CPU a span, library's threads", f"{cost.background_us:.0f} µs", "")
        table = Table("Growth of the agent's memory", "", "half way", "at the end", "at the end, not recording")
        for name, runs, turns in ((f"{size:,} runs of 3 turns", size, 3), (f"one run of {size:,} turns", 1, size)):
            sizes = [*measure_memory(server.url, runs, turns, True), measure_memory(server.url, runs, turns, False)[-1]]
            table.row(name, *(f"{megabytes:.0f} MB" for megabytes in sizes))


if __name__ == "__main__":
    main()
