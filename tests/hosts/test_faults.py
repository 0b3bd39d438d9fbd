"""Whatever happens to the processes, the results are those of `replay` on the same spans."""

import os
import random
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import pytest

from spanwatch.control.records import FindingRecord
from spanwatch.history import History
from spanwatch.history.settings import HistorySettings
from spanwatch.history.store import records
from spanwatch.streams.kafka.outgoing import RECORDS
from tests.support import workload
from tests.support.broker import Broker
from tests.support.samples import consume, looping, produce
from tests.support.server import Server
from tests.support.waiting import until
from tests.support.workload import FLAGS, Workload, census, ids_of, stored_runs, totals_of

SEED = int(os.environ.get("FAULT_SEED", 1))
SESSION_SECONDS = 3
HASTY = f"""
from spanwatch.engine import outages
from spanwatch.streams.kafka import client

client.GROUP_OPTIONS |= {{"session_timeout_ms": {SESSION_SECONDS * 1000}, "heartbeat_interval_ms": 300}}
outages.RETURN_SECONDS = 3  # the feeder is back sooner than an exporter would be
"""
SIZES = [(1000, 4), pytest.param(10_000, 20, marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def crowd(tmp_path, monkeypatch, caplog):
    caplog.set_level("CRITICAL", "aiokafka")
    (tmp_path / "crowd.py").write_text(workload.DETECTORS)
    monkeypatch.syspath_prepend(tmp_path)


class Feeder(threading.Thread):
    """Sends a share of the requests during each fault, and repeats each until it is accepted, as exporters do."""

    def __init__(self, requests: list[bytes], send: Callable[[list[bytes]], None], seconds: float) -> None:
        super().__init__(daemon=True)
        self._requests, self._send, self._seconds = requests, send, seconds
        self.start()

    def run(self) -> None:
        size = max(1, round(len(self._requests) / self._seconds / 10))
        for at in range(0, len(self._requests), size):
            while True:
                with suppress(Exception):
                    self._send(self._requests[at : at + size])
                    break
                time.sleep(0.2)
            time.sleep(0.1)


def shares(requests: list[bytes], count: int) -> list[list[bytes]]:
    return [requests[len(requests) * n // count : len(requests) * (n + 1) // count] for n in range(count)]


def check_totals(server: Server, expected: dict) -> None:
    with suppress(AssertionError):  # the comparison below says more
        until(lambda: totals_of(stored_runs(server)) == expected, 90)
    assert totals_of(stored_runs(server)) == expected


def check_findings(got: list[FindingRecord], wanted: list[FindingRecord]) -> None:
    assert len(ids_of(wanted)) > 100
    assert ids_of(got) == ids_of(wanted)


def census_says(server: Server, findings: Callable[[], list[FindingRecord]]) -> str:
    server.send((question := census()).protobuf())
    return until(lambda: [found.summary for found in findings() if found.subject == question.trace_id])[0]


@pytest.mark.parametrize(("runs", "faults"), SIZES)
def test_the_embedded_server_keeps_every_span_that_got_a_200(serve, runs, faults):
    rng, load = random.Random(SEED), Workload(runs, SEED)
    server = serve(*FLAGS)

    def send(requests: list[bytes]) -> None:
        for request in requests:
            server.send(request)

    for share in shares(load.requests, faults):
        feeder = Feeder(share, send, seconds=1.5)
        time.sleep(rng.uniform(0.2, 1.4))
        server.stop() if rng.random() < 0.2 else server.kill()
        server.start()
        feeder.join()

    def findings() -> list[FindingRecord]:
        with History(server.data_dir / "history.db", HistorySettings()).read() as db:
            return [record for record in records.load(db, "1") if isinstance(record, FindingRecord)]

    totals, wanted = load.replayed()
    check_totals(server, totals)
    check_findings(findings(), wanted)
    assert census_says(server, findings) == f"{sum(run[1] for run in totals.values())} tools, {runs} runs"


@pytest.mark.parametrize(("runs", "faults"), SIZES)
def test_kafka_workers_lose_and_double_nothing(serve, tmp_path, prefix, runs, faults):
    (tmp_path / "sitecustomize.py").write_text(HASTY)
    rng, load = random.Random(SEED), Workload(runs, SEED)
    kinds = ["kill", "pause", "broker", "join"]
    kinds += rng.choices(["kill", "pause", "join", "stop"], [3, 2, 1, 1], k=faults - len(kinds))
    rng.shuffle(kinds)
    with Broker(tmp_path / "kafka") as broker:

        def worker() -> Server:
            return serve("--kafka", broker.address, *FLAGS, wait=False)

        def send(requests: list[bytes]) -> None:
            produce(broker.address, f"{prefix}.in", requests, request_timeout_ms=5000)

        def findings() -> list[FindingRecord]:
            found = [
                each
                for record in consume(broker.address, f"{prefix}.findings")
                for each in RECORDS.unpack(record.value)
            ]
            return [each for each in found if isinstance(each, FindingRecord)]

        workers = [each.wait_ready() for each in [worker() for _ in range(3)]]
        for kind, share in zip(kinds, shares(load.requests, faults), strict=True):
            feeder = Feeder(share, send, seconds=SESSION_SECONDS + 1)
            time.sleep(rng.uniform(0.5, 1.5))
            victim = rng.choice(workers)
            print(time.strftime("%X"), kind, victim.directory.name)
            match kind:
                case "kill" | "stop":
                    victim.kill() if kind == "kill" else victim.stop()
                    time.sleep(rng.choice([0, SESSION_SECONDS + 1]))
                    victim.start(wait=rng.random() < 0.7)
                case "pause":
                    victim.process.send_signal(signal.SIGSTOP)
                    time.sleep(SESSION_SECONDS + rng.choice([-2, 2, 2]))  # mostly for longer than its session
                    victim.process.send_signal(signal.SIGCONT)
                case "join":  # a new machine, with no files, replaces an old one
                    workers.append(worker().wait_ready())
                    workers.remove(victim)
                    victim.kill()
                case "broker":
                    broker.stop()
                    broker.start()
            feeder.join()
        for each in workers:
            each.wait_ready()

        totals, wanted = load.replayed()
        check_totals(workers[0], totals)
        check_findings(findings(), wanted)
        assert census_says(workers[0], findings) == f"{sum(run[1] for run in totals.values())} tools, {runs} runs"


@pytest.mark.slow
def test_partitions_that_come_back_to_a_worker_are_recovered_at_the_first_try(serve, kafka, prefix):
    flags, config = ("--kafka", kafka), "[fuse]\nenabled = false"
    workers = [serve(*flags, config=config, env={"SPANWATCH_KAFKA__PARTITIONS": "8"}) for _ in range(3)]
    for turn in range(9):
        victim, witness, traces = workers[turn % 3], workers[turn % 3 - 1], [looping() for _ in range(64)]
        victim.kill()
        produce(kafka, f"{prefix}.in", [trace.protobuf() for trace in traces])
        assert all(witness.signal(trace.trace_id, 100, "kill") for trace in traces)
        victim.start()
    assert not any("restarting the stream stages" in worker.log.read_text() for worker in workers)
