"""A fleet: many agent processes that each end one span a second, and send it at once."""

import gc
import json
import multiprocessing
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator, MutableSequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter

from benchmarks import loads
from spanwatch.agent import connect

MOST_PROCESSES = 1000  # each takes 11 MB of its own, so further agents share a process
TURNS = 4  # a model call and a tool call each. With the answer and the root, a run has ten spans

Counts = MutableSequence[int]  # the spans that each agent has ended
Runs = Callable[[], AbstractContextManager[object]]  # each call begins a run
Way = Callable[[str, TracerProvider], Runs]  # sets a provider up to send to an address
Agent = Callable[[Counts, int, int], None]  # one process's work, given its parent's id and its own number


def with_library(url: str, provider: TracerProvider) -> Runs:
    watch = connect(url, provider=provider)
    watch.ready(60)
    return partial(watch.run, "support")


def by_http(url: str, provider: TracerProvider) -> Runs:
    return _plain(HttpExporter(f"{url}/v1/traces"), provider)


def by_grpc(address: str, provider: TracerProvider) -> Runs:
    return _plain(GrpcExporter(address, insecure=True), provider)


def _plain(exporter: SpanExporter, provider: TracerProvider) -> Runs:
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    root = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "support"}
    return partial(provider.get_tracer("bench").start_as_current_span, "invoke_agent support", attributes=root)


def running(way: Way, address: str, agents: int) -> AbstractContextManager[Counts]:
    return forked(partial(_agent, way, address), agents)


@contextmanager
def forked(agent: Agent, agents: int) -> Iterator[Counts]:
    spawn = multiprocessing.get_context("spawn")
    counts = spawn.RawArray("q", agents)
    parent = spawn.Process(target=_fork_agents, args=(agent, counts))
    parent.start()
    try:
        yield counts
    finally:
        parent.terminate()
        parent.join()


def _fork_agents(agent: Agent, counts: Counts) -> None:
    """Forked from one parent, they share most of their memory."""
    gc.freeze()
    fork = multiprocessing.get_context("fork")
    shares = [range(first, len(counts), MOST_PROCESSES) for first in range(min(len(counts), MOST_PROCESSES))]
    children = [fork.Process(target=_side_by_side, args=[agent, counts, os.getpid(), share]) for share in shares]
    for child in children:
        child.start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    signal.sigwait([signal.SIGTERM])
    for child in children:
        child.kill()


def _side_by_side(agent: Agent, counts: Counts, parent: int, numbers: range) -> None:
    for number in numbers[1:]:
        threading.Thread(target=agent, args=[counts, parent, number], daemon=True).start()
    agent(counts, parent, numbers[0])


def _agent(way: Way, address: str, counts: Counts, parent: int, number: int) -> None:
    chance = random.Random(number)
    provider = TracerProvider(resource=Resource.create({"service.name": f"agent-{number % 5}"}))
    run, tracer = way(address, provider), provider.get_tracer("bench")

    def work() -> None:
        time.sleep(chance.uniform(0.5, 1.5))
        counts[number] += 1

    def call(name: str, attributes: dict[str, str | int]) -> None:
        with tracer.start_as_current_span(name, attributes=attributes):
            work()

    turns = chance.randint(0, TURNS)  # so that the runs do not all end together
    while os.getppid() == parent:
        with run():
            for turn in range(turns):
                call("chat gpt-4o", _model_call(chance, turn))
                call("execute_tool", _tool_call(chance))
            call("chat gpt-4o", _model_call(chance, turns))
            work()
        turns = TURNS


def _model_call(chance: random.Random, turn: int) -> dict[str, str | int]:
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.response.id": chance.randbytes(12).hex(),
        "gen_ai.usage.input_tokens": 1000 + 300 * turn + chance.randrange(100),
        "gen_ai.usage.output_tokens": chance.randrange(20, 200),
    }


def _tool_call(chance: random.Random) -> dict[str, str | int]:
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": chance.choice(loads.TOOLS),
        "gen_ai.tool.call.id": chance.randbytes(12).hex(),
        "gen_ai.tool.call.arguments": json.dumps({"id": chance.randrange(10**6)}),
        "gen_ai.tool.call.result": " ".join(chance.choices(loads.WORDS, k=15)),
    }
