"""Requests are saved in groups, each gets its own answer, and overload loses nothing."""

import asyncio
import http.client
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from spanwatch.engine.engine import Engine
from spanwatch.intake.otlp import Undecodable
from spanwatch.settings import Settings
from spanwatch.streams.checkpoint import CannotSave
from spanwatch.streams.embedded import progress
from spanwatch.streams.embedded.host import Embedded
from spanwatch.streams.embedded.journal import Journal, JournalEntry
from spanwatch.streams.host import Unavailable
from spanwatch.testing import Trace
from spanwatch.web.agents.receiver import ALL_TAKEN, GROUP_BYTES, Export, Gathering, Receiver
from tests.support.samples import healthy, looping
from tests.support.waiting import until

PROTOBUF = {"Content-Type": "application/x-protobuf"}


@pytest.mark.parametrize("seed", range(3))
def test_groups_keep_the_order_and_the_bound_and_leave_nothing_waiting(seed):
    chance, groups = random.Random(seed), []
    sizes = [chance.choice([0, 500, 500, 500, 50_000, 300_000]) for _ in range(200)]

    async def play() -> None:
        done = asyncio.Event()

        async def deal_with(exports: list[Export]) -> None:
            groups.append(group := [int(export.peer) for export in exports])
            await asyncio.sleep(chance.choice([0, 0.001]))
            if group[-1] == len(sizes) - 1:
                done.set()

        requests = Gathering(deal_with, 0.03)
        for number, size in enumerate(sizes):
            await requests.add(
                Export("http", str(number), bytes(size), False, lambda answer: None), hurry=chance.random() < 0.02
            )
            if chance.random() < 0.2:
                await asyncio.sleep(0.001)
        await asyncio.wait_for(done.wait(), 60)

    asyncio.run(play())
    assert [number for group in groups for number in group] == list(range(len(sizes)))
    assert len(groups) < len(sizes)
    assert all(sum(sizes[number] for number in group[:-1]) < GROUP_BYTES for group in groups)


def with_receiver(folder, play) -> None:
    """Runs `play` with the receiver of an embedded host in this process."""

    async def main() -> None:
        host = Embedded(Settings.model_validate({"server": {"data_dir": folder, "grpc": "127.0.0.1:0"}}), watchdog=None)
        started = asyncio.Event()
        work = asyncio.create_task(host.run(started.set))
        await started.wait()
        try:
            await asyncio.wait_for(play(Receiver(host)), 60)
        finally:
            work.cancel()
            await asyncio.wait([work])

    asyncio.run(main())


@pytest.mark.parametrize("patient", [False, True])
def test_each_request_of_a_group_has_its_own_answer_and_none_before_the_journal_is_written(tmp_path, patient):
    spoiled = healthy().request()
    spoiled.resource_spans[0].scope_spans[0].spans[0].span_id = b"short"
    bodies = [healthy().protobuf(), b"\xff\xff", spoiled.SerializeToString(), healthy().protobuf()]

    async def play(receiver: Receiver) -> None:
        answers, journal = asyncio.Queue(), receiver.host._journal

        def note(answer: object) -> None:
            answers.put_nowait((answer, sum(len(entry.steps) for _, entry in journal.after(-1))))

        for body in bodies:
            await receiver.take(Export("test", "", body, False, note, patient))
        receiver.answer_soon()
        (first, stored), (bad, _), (partly, _), (last, _) = [await answers.get() for _ in bodies]
        assert first is last is ALL_TAKEN
        assert isinstance(bad, Undecodable)
        assert partly.partial_success.rejected_spans == 1
        assert stored == 3 * len(spoiled.resource_spans[0].scope_spans[0].spans) - 1

    with_receiver(tmp_path, play)


def test_a_patient_sender_is_told_when_the_journal_cannot_be_written(tmp_path):
    async def play(receiver: Receiver) -> None:
        answers, db = asyncio.Queue(), receiver.host._journal._db
        db.execute(f"PRAGMA max_page_count = {db.execute('PRAGMA page_count').fetchone()[0]}")
        export = Export("test", "", b"".join(healthy().protobuf() for _ in range(50)), False, answers.put_nowait, True)
        await receiver.take(export)
        assert isinstance(await answers.get(), Unavailable)
        db.execute("PRAGMA max_page_count = 1000000")

    with_receiver(tmp_path, play)


def test_what_is_acknowledged_is_synced_to_the_disk_without_a_checkpoint(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino) or fsync(file))
    monkeypatch.setattr(Embedded, "_worth_saving", lambda *_: False)

    async def play(receiver: Receiver) -> None:
        await receiver.traces("http", "", Trace().model().protobuf(), False)
        while (tmp_path / "journal.db-wal").stat().st_ino not in synced:
            await asyncio.sleep(0.05)

    with_receiver(tmp_path, play)


def test_a_failed_flush_leaves_its_entries_for_the_next(tmp_path):
    steps = Engine(Settings()).context.intake.protobuf(healthy().protobuf(), 1.0).steps * 100
    with closing(Journal(tmp_path)) as journal:
        journal._db.execute("PRAGMA max_page_count = 1")
        journal.add(JournalEntry(steps))
        with pytest.raises(CannotSave):
            journal.flush()
        journal._db.execute("PRAGMA max_page_count = 1000000")
        journal.add(JournalEntry(steps[:1]))
        journal.flush()
        assert [(at, entry.steps) for at, entry in journal.after(-1)] == [(0, steps), (1, steps[:1])]


def test_open_runs_take_turns_for_history_but_a_flagged_one_goes_first(monkeypatch):
    monkeypatch.setattr(progress, "RUNS_AT_ONCE", 3)
    monkeypatch.setattr(progress, "RUNS_A_SECOND", 0)
    engine = Engine(Settings(), lambda: 1.8e9, checkpoints=True)
    turns, traces = progress.Progress(engine.runs), [*(Trace().model() for _ in range(10)), looping()]
    for trace in traces:
        engine.take(engine.context.intake.protobuf(trace.protobuf(), 1.8e9).steps)
    turns.note(saving=True)
    ids = [trace.trace_id for trace in traces]
    assert {run.trace_id for run in turns.take()} == {*ids[:3], ids[-1]}
    assert [run.trace_id for run in turns.take(everything=True)] == ids[3:]
    assert len(progress.Progress(engine.runs).take(everything=True)) == len(ids), "a restart forgets whose turn it is"


def test_every_span_with_a_200_survives_a_kill_9_while_spans_keep_coming(serve):
    server, traces = serve(), [Trace().model() for _ in range(100)]
    connections = [http.client.HTTPConnection(server.http) for _ in range(10)]
    for at in range(0, len(traces), len(connections)):
        for connection, trace in zip(connections, traces[at:], strict=False):
            connection.request("POST", "/v1/traces", trace.protobuf(), PROTOBUF)
        for connection in connections:
            with connection.getresponse() as answer:
                assert answer.status == 200
    server.kill()
    for connection in connections:
        connection.close()
    assert server.start().metric("spanwatch_open_runs") == len(traces)


@pytest.mark.parametrize("way", ["http", "grpc"])
def test_the_python_exporter_sends_again_what_was_refused_for_overload(serve, way):
    server = serve(config="[limits]\npending_bytes = 1000")
    slow = http.client.HTTPConnection(server.http)
    slow.request("POST", "/v1/traces", bytes(998), headers=PROTOBUF | {"Content-Length": "999"})
    until(lambda: server.request("POST", "/v1/traces", healthy().protobuf(), PROTOBUF).status == 503)
    refused, taken = server.metric("spanwatch_limit_hits_total"), server.metric("spanwatch_spans_total")
    if way == "http":
        exporter = HttpExporter(f"{server.url}/v1/traces", timeout=100)
    else:
        exporter = GrpcExporter(server.grpc, insecure=True, timeout=100)
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with ThreadPoolExecutor() as pool:
        pool.submit(provider.get_tracer("test").start_span("chat").end)
        until(lambda: server.metric("spanwatch_limit_hits_total") > refused)
        slow.close()
    provider.shutdown()
    assert server.metric("spanwatch_spans_total") == taken + 1
