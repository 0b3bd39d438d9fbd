"""The sections that run servers."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks import agent, kill_latency, loads, refusals, subjects
from benchmarks.bench import BATCH, Bench
from benchmarks.loads import Load
from benchmarks.table import COST, Table, at_least, at_most, cost
from tests.support.broker import Broker


def otlp(bench: Bench) -> None:
    columns = ("Interface", "Load", "Spans a request", *COST, "Compared", "Target")
    table = Table("The embedded server, with journal, checkpoints and history", *columns)
    for load, size in _shapes(bench):
        [replay], binary = bench.cpu(load, "replay") if size == BATCH else [0], 0.0
        for way, name in {"http": "HTTP", "grpc": "gRPC", "json": "HTTP, JSON"}.items():
            with subjects.spanwatch(bench) as server:
                ours = server.cpu(bench, way, load, size)
            if way == "json":
                compared = f"{ours / binary:.2f} times protobuf", at_most(ours / binary, 3)
            elif replay:
                compared = f"{replay / ours:.0%} of replay's rate", at_least(100 * replay / ours, 60, "%")
            else:
                compared = "", ""
            binary = binary or ours
            table.row(name, load.name, str(size), *cost(ours), *compared)


def crowd(bench: Bench) -> None:
    columns = "Open runs", "Spans a run", *COST, "Times the first", "Target"
    table, costs = Table("The embedded server as open runs take turns", *columns), []
    for open_runs, steps in ((100, 10), (bench.size(100_000), 10), (bench.size(400), 1000)):
        load = loads.generated("crowd", max(bench.size(100_000), steps * open_runs), steps, open_runs)
        # With default settings, so that no run goes idle while it waits for its turn.
        with subjects.spanwatch(bench, config="") as server:
            costs.append(server.cpu(bench, "http", load, BATCH))
        ratio = costs[-1] / costs[0]
        target = at_most(ratio, 2) if len(costs) > 1 else ""
        table.row(f"{open_runs:,}", f"{steps:,}", *cost(costs[-1]), f"{ratio:.2f}", target)


def kafka(bench: Bench) -> None:
    table = Table("Kafka, all stages", "Consumer", "Load", "Spans a record", *COST, "Times plain Faust", "Target")
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder)) as broker:
        with subjects.plain_faust(broker.address) as app:
            plain = app.cpu(bench, "kafka", _few(bench), 1)
        table.row("plain Faust", "lean", "1", *cost(plain), "", "")
        for workers, load, size in [*((1, *shape) for shape in _shapes(bench)), (2, bench.lean, 50)]:
            with subjects.spanwatch(bench, broker.address, workers) as cluster:
                ours = cluster.cpu(bench, "kafka", load, size)
            ratio = f"{plain / ours:.1f}" if load.name == "lean" else ""
            target = at_least(plain / ours, 10) if size == 50 else ""
            table.row(f"{workers} worker{'s' * (workers > 1)}", load.name, str(size), *cost(ours), ratio, target)


def collector(bench: Bench) -> None:
    title = f"Beside the Collector's tail sampler, by OTLP/HTTP at {BATCH} spans a request"
    table = Table(title, "Load", "Collector, µs", *COST, "Times its rate", "Aim")
    for load in [bench.lean] if bench.quick else [bench.lean, bench.captures, *bench.real]:
        with subjects.tail_sampler() as sampler:
            theirs = sampler.cpu(bench, "http", load, BATCH)
        with subjects.spanwatch(bench) as server:
            ours = server.cpu(bench, "http", load, BATCH)
        table.row(load.name, cost(theirs)[0], *cost(ours), f"{theirs / ours:.2f}", at_least(theirs / ours, 2))


def agent_library(bench: Bench) -> None:
    agent.report(agent.measure(runs=bench.size(200), repeats=max(bench.repeats, 1 if bench.quick else 5)))


def refusal_check(bench: Bench) -> None:
    refusals.report(refusals.measure((0, 100, bench.size(100_000))))


def kills(bench: Bench) -> None:
    """At half of full load, which is the rate at which one server would use a whole core."""
    results, notes = [], []
    for kafka, host in ((False, "embedded"), (True, "on one Kafka worker")):
        measure = partial(kill_latency.measure, kafka, bench.size(400), bench.size(100))
        results += [] if bench.quick else measure()
        for size in (kill_latency.BATCH, 1):
            full = kill_latency.full_load(kafka, size, 0.5 if bench.quick else 8)
            results += measure(200 if bench.quick else round(full / 2), size)
            notes.append(f"Full load is {full:,.0f} spans a second {host}, at {size} a request.")
    kill_latency.report(results)
    print("", *notes, sep="\n")


def _few(bench: Bench) -> Load:
    return loads.generated("lean", bench.size(20_000))


def _shapes(bench: Bench) -> list[tuple[Load, int]]:
    """Each load, with the spans a request at which it is sent."""
    if bench.quick:
        return [(bench.lean, BATCH)]
    return [(_few(bench), 1), (bench.lean, 50), *((load, BATCH) for load in (bench.lean, bench.captures, *bench.real))]
