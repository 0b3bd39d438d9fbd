"""The servers that are measured, each a real process, and the one way in which all of them are."""

import secrets
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import loads, senders
from benchmarks.bench import ROOT, Bench
from tests.support.collector import Collector, listening, running_collector
from tests.support.programs import free_port
from tests.support.server import Server
from tests.support.waiting import until

# Runs whose root never comes would otherwise be waited for for ten minutes.
CONFIG = "[runs]\nidle_seconds = 10"
QUICK_CONFIG = "[runs]\nidle_seconds = 1\ngrace_seconds = 0.2"
QUIET = 0.15  # of a core, for each process
WAIT_SECONDS = 900
TICK = 0.01  # the system counts CPU time in these, so a quick form's may read as none


@dataclass
class Sent:
    spans: int = 0
    traces: int = 0


@dataclass(frozen=True)
class Subject:
    pids: list[int]
    # By the name of the way in: http, json, grpc or kafka.
    senders: dict[str, Callable[[Iterable[bytes]], None]]
    # Whether its own counters say that it has dealt with all that it was sent.
    finished: Callable[[Sent], bool]
    sent: Sent

    def cpu(self, bench: Bench, way: str, load: loads.Load, size: int) -> float:
        """CPU seconds a span, of all threads of all its processes: the best of the tries, after one to warm up."""
        self._work(bench, way, loads.generated("warm-up", 100 if bench.quick else 2000), size)
        return min(self._work(bench, way, load, size) for _ in range(bench.repeats))

    def _work(self, bench: Bench, way: str, load: loads.Load, size: int) -> float:
        bodies, traces = [], []
        # The count so far is a seed that no earlier try had, so nothing arrives as a duplicate.
        room = 900_000 if way == "kafka" else loads.REQUEST_BYTES
        for request in load.requests(size, seed=self.sent.spans, room=room):
            bodies.append(loads.as_json(request) if way == "json" else request.SerializeToString())
            traces += (span.trace_id for span in loads.spans_in(request))
        self.sent.spans += len(traces)
        self.sent.traces += len(set(traces))
        start = self._used()
        self.senders[way](bodies)
        return max(TICK, self._settled(0.2 if bench.quick else 1) - start) / len(traces)

    def _settled(self, pause: float) -> float:
        """The CPU used once the counters say finished and the processes have then gone quiet: history lags behind."""
        finished, deadline = False, time.monotonic() + WAIT_SECONDS
        while time.monotonic() < deadline:
            before = self._used()
            time.sleep(pause)
            if self._used() - before <= QUIET * pause * len(self.pids):
                if finished:
                    return self._used()
                finished = self.finished(self.sent)
        raise RuntimeError(f"not finished after {WAIT_SECONDS} s")

    def _used(self) -> float:
        return sum(map(cpu_seconds, self.pids))


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


@contextmanager
def spanwatch_servers(config: str, kafka: str | None = None, workers: int = 1) -> Iterator[list[Server]]:
    """On Kafka they are one new cluster, whose input topic is in each one's `env`."""
    prefix = f"b{secrets.token_hex(4)}"
    flags = ["--kafka", kafka] if kafka else []
    env = {"SPANWATCH_KAFKA__PREFIX": prefix, "SPANWATCH_KAFKA__INPUT_TOPIC": f"{prefix}.in"}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        servers = [Server(Path(folder, str(number)), *flags, config=config, env=env) for number in range(workers)]
        for server in servers:
            stack.callback(server.kill)
            server.start()
        yield [server.wait_ready() for server in servers]


@contextmanager
def spanwatch(bench: Bench, kafka: str | None = None, workers: int = 1, config: str = CONFIG) -> Iterator[Subject]:
    with spanwatch_servers(QUICK_CONFIG if bench.quick else config, kafka, workers) as servers:
        first = servers[0]
        ways = {"http": partial(senders.by_http, first.url), "grpc": partial(senders.by_grpc, first.grpc)}
        ways["json"] = ways["http"]
        if kafka:
            ways["kafka"] = partial(senders.by_kafka, kafka, first.env["SPANWATCH_KAFKA__INPUT_TOPIC"])

        def finished(sent: Sent) -> bool:
            read = _scrape(*(server.url for server in servers))
            if read("spanwatch_dead_letters_total"):
                raise RuntimeError(f"spans were set aside:\n{first.log.read_text()}")
            waiting = read("spanwatch_open_runs") + read("spanwatch_lag_records")
            return read("spanwatch_spans_total") >= sent.spans and read("spanwatch_runs_total") > 0 and not waiting

        yield Subject([server.process.pid for server in servers], ways, finished, Sent())


@contextmanager
def plain_faust(kafka: str) -> Iterator[Subject]:
    topic, port = f"plain-{secrets.token_hex(4)}", free_port()
    senders.create_topic(kafka, topic)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.plain_faust", kafka, topic, str(port), folder]
        with subprocess.Popen(command, cwd=ROOT) as process:

            def finished(sent: Sent) -> bool:
                if process.poll() is not None:
                    raise RuntimeError("the plain Faust app has ended")
                return _scrape(f"http://127.0.0.1:{port}")("spans") >= sent.spans

            try:
                yield Subject([process.pid], {"kafka": partial(senders.by_kafka, kafka, topic)}, finished, Sent())
            finally:
                process.kill()


@contextmanager
def empty_handler() -> Iterator[tuple[int, str]]:
    """Its process id and its URL."""
    port = free_port()
    with subprocess.Popen([sys.executable, "-m", "benchmarks.empty", str(port)], cwd=ROOT) as process:
        try:
            until(lambda: listening(port), 60, "the empty handler to listen")
            yield process.pid, f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@contextmanager
def sampling_collector() -> Iterator[tuple[Collector, str]]:
    """It comes with the URL of its metrics."""
    port = free_port()
    with running_collector(ROOT / "benchmarks" / "tail_sampling.yaml", COLLECTOR_METRICS_PORT=str(port)) as collector:
        yield collector, f"http://127.0.0.1:{port}"


@contextmanager
def tail_sampler() -> Iterator[Subject]:
    def finished(sent: Sent) -> bool:
        decided = "otelcol_processor_tail_sampling_global_count_traces_sampled_total"
        return _scrape(metrics_url)(decided) >= sent.traces

    with sampling_collector() as (collector, metrics_url):
        yield Subject([collector.pid], {"http": partial(senders.by_http, collector.url)}, finished, Sent())


def _scrape(*urls: str) -> Callable[[str], float]:
    """Reads the metrics once, and gives the sum of the samples of a name."""
    samples = []
    for url in urls:
        with urllib.request.urlopen(f"{url}/metrics", timeout=60) as page:
            families = text_string_to_metric_families(page.read().decode())
            samples += (sample for family in families for sample in family.samples)
    return lambda name: sum(sample.value for sample in samples if sample.name == name)
