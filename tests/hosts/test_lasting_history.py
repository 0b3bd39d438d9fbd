"""On a real broker, history outlives any worker."""

import asyncio
import json
import os
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from typing import Any

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import NewTopic, RecordsToDelete

from spanwatch.history.replica.tables import SHELVES
from spanwatch.settings.sections import KafkaSettings
from spanwatch.streams.kafka.consumers import puller
from spanwatch.streams.kafka.setup import connect
from tests.hosts.test_upgrade import source_of
from tests.recording.making import Chat, topic_bytes
from tests.support.broker import Broker
from tests.support.files import files_with
from tests.support.samples import consume, healthy, looping, produce
from tests.support.server import Server
from tests.support.waiting import until

CONFIG = "[runs]\ngrace_seconds = 0.1\n[alerts]\nunheard_seconds = 3000\n[recording]\notlp = true\n"
WHO = {"author": "ops", "reason": "a test"}
ERASURE = {"dimension": "user", "value": "alice-secret", "author": "dpo"}
SOURCES = ("steps", "summaries", "findings", "commands")
PAGES = (
    *(f"/api/costs?since=all&by={by}" for by in ("agent", "model", "tool", "user")),
    *("/api/tools?since=all", "/api/verdicts"),
    *("/api/runs?limit=1000", "/api/runs?where=user=bob", "/api/incidents", "/api/audit", "/api/review"),
)
# Each server reads its own clock, and draws its own ids.
UNEQUAL = {
    "seconds_to_stop",
    "time",
    "opened",
    "until",
    "since",
    "id",
    "expires",
    "first_arrival",
    "last_arrival",
    "first",
    "last",
}


def settings(prefix: str, more: str = "") -> str:
    return f"{CONFIG}[kafka]\nprefix = '{prefix}'\ninput_topic = '{prefix}.in'\npartitions = 3\n{more}"


def answer(server: Server, path: str) -> Any:
    """The first that does not say that history is catching up."""

    def whole() -> Any:
        got = server.get(path)
        assert got.status in (200, 503), got
        return got if got.status == 200 and "Spanwatch-History" not in got.headers else None

    return until(whole, 90, path).json()


def runs(server: Server) -> int:
    return answer(server, "/api/costs?since=all")["total"]["runs"]


def comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: comparable(each) for key, each in value.items() if key not in UNEQUAL}
    if isinstance(value, list):
        return sorted(map(comparable, value), key=repr)
    return round(value, 9) if isinstance(value, float) else value


def answers(server: Server, *traces: str) -> list[str]:
    """As lines, so that a difference is easy to see."""
    paths = (*PAGES, *(f"/api/runs/{id}" for id in traces))
    return json.dumps({path: comparable(answer(server, path)) for path in paths}, indent=1).splitlines()


def customers(count: int, *users: str) -> bytes:
    return b"".join(healthy(dimensions={"user": users[n % len(users)]}).protobuf() for n in range(count))


def recorded_run() -> bytes:
    chat = Chat("I am alice-secret", dimensions={"user": "alice-secret"})
    for _ in range(8):
        chat.turn("search", {"q": "refund"}, "Refunds within 30 days.")
    return chat.answer("Sorry.").trace.protobuf()


def work(servers: list[Server], name: str) -> str:
    """The same runs, kill, receipt, verdict, order and silence for each. Returns the id of the killed trace."""
    ordinary, stuck = customers(20, "alice", "bob"), looping(name)
    for server in servers:
        before = runs(server)
        server.send(ordinary + stuck.protobuf())
        kill = server.signal(stuck.trace_id, 60, "kill")
        assert server.post("/v1/receipts", {"signal_id": kill["id"], "trace_id": stuck.trace_id}).status == 204
        until(lambda server=server: b'"stopped"' in server.get(f"/api/runs/{stuck.trace_id}").body)
        assert server.post("/api/verdicts", {"finding_id": kill["id"], "right": True, "author": "ops"}).status == 201
        assert server.post("/api/commands", WHO | {"verb": "spare", "agent": f"vip-{name}"}).status == 201
        assert server.post("/api/silences", WHO | {"seconds": 3600, "match": {"agent": "noisy"}}).status == 201
        until(lambda server=server, before=before: runs(server) == before + 20)
    return stuck.trace_id


def age(kafka: str, prefix: str) -> None:
    """Deletes what the topics that feed history hold, as their retention would."""

    async def delete() -> None:
        async with AIOKafkaConsumer(*(f"{prefix}.{name}" for name in SOURCES), bootstrap_servers=kafka) as consumer:
            ends = await consumer.end_offsets(list(consumer.assignment()))
        async with connect(KafkaSettings(bootstrap=kafka), 30) as admin:
            await admin.delete_records({partition: RecordsToDelete(end) for partition, end in ends.items()})

    asyncio.run(delete())


def stored_by(text: bytes, *servers: Server) -> list[str]:
    return [name for server in servers for name in files_with(server.data_dir, text.decode())]


def copied_runs(server: Server) -> int:
    try:
        with closing(sqlite3.connect(f"file:{server.data_dir}/history.db?mode=ro", uri=True)) as db:
            return db.execute("SELECT count(*) FROM runs").fetchone()[0]
    except sqlite3.Error:
        return 0


def has_no_faults(*servers: Server) -> bool:
    return not any("Traceback" in server.log.read_text() for server in servers)


def test_a_worker_with_an_empty_or_damaged_folder_answers_as_the_embedded_server_does(serve, kafka, prefix):
    embedded, worker = serve(config=CONFIG, wait=False), serve("--kafka", kafka, config=settings(prefix))
    killed = work([embedded.wait_ready(), worker], "stuck")
    wanted = answers(embedded, killed)
    assert worker.stop() == 0
    age(kafka, prefix)
    history = worker.data_dir / "history.db"
    history.write_bytes(history.read_bytes()[:20_000])
    assert answers(worker.start(), killed) == wanted
    assert not list(worker.data_dir.glob("*damaged*")) and has_no_faults(worker)


@pytest.mark.slow
def test_three_workers_are_replaced_by_empty_ones_while_the_topics_keep_20_seconds(serve, kafka, prefix):
    def worker() -> Server:
        return serve("--kafka", kafka, config=settings(prefix, f"retention_hours = {20 / 3600}"))

    embedded, workers, killed = serve(config=CONFIG), [worker() for _ in range(3)], []
    for number, ending in enumerate((Server.stop, Server.kill, Server.stop)):
        killed.append(work([embedded, workers[-1]], f"stuck-{number}"))
        until(lambda: killed[-1].encode() not in topic_bytes(kafka, f"{prefix}.findings"), 90)
        ending(workers.pop(0))
        workers.append(worker())
    for each in workers:
        assert answers(each, *killed) == answers(embedded, *killed)
    assert runs(workers[0]) == 60 and has_no_faults(*workers)


@pytest.mark.slow
def test_a_request_for_a_frozen_control_process_is_answered_once_that_is_replaced(serve, kafka, prefix):
    workers = [serve("--kafka", kafka, config=settings(prefix)) for _ in range(2)]
    assert runs(workers[1]) == 0
    other, control = sorted(workers, key=Server.became_control)
    os.kill(control.process.pid, signal.SIGSTOP)
    got = other.get("/api/runs")
    control.kill()
    assert got.status == 503 and b"has been replaced" in got.body
    assert runs(other) == 0


@pytest.mark.slow
def test_a_paused_control_process_and_a_killed_one_count_nothing_twice(serve, kafka, prefix):
    first = serve("--kafka", kafka, config=settings(prefix))
    first.send(customers(30, "alice"))
    until(lambda: runs(first) == 30)  # which it has yet to publish
    os.kill(first.process.pid, signal.SIGSTOP)
    second = serve("--kafka", kafka, config=settings(prefix))
    second.send(customers(20, "bob"))
    until(lambda: runs(second) == 50)
    os.kill(first.process.pid, signal.SIGCONT)
    second.send(customers(10, "bob"))
    until(lambda: runs(first) == runs(second) == 60)
    wanted = answers(second)
    assert "loaded again" not in second.log.read_text()
    first.kill()
    second.kill()
    third = serve("--kafka", kafka, config=settings(prefix))
    assert answers(third) == wanted
    third.kill()
    assert answers(first.start()) == wanted


@pytest.mark.slow
def test_an_erased_value_leaves_the_topics_and_the_files_of_workers_that_slept_through_it(serve, kafka, prefix):
    hasty = "'segment.ms' = '1000'\n'max.compaction.lag.ms' = '1000'\n'delete.retention.ms' = '1000'"
    config = settings(prefix, f"retention_hours = 0.01\n[kafka.compacted_topic_config]\n{hasty}")
    secret, topics = b"alice-secret", [f"{prefix}.history", f"{prefix}.recordings"]
    workers = [serve("--kafka", kafka, config=config) for _ in range(3)]
    workers[0].send(recorded_run() + customers(20, "alice-secret", "bob"))
    until(lambda: all(copied_runs(each) == 21 and list(each.data_dir.glob("*.recordings/*")) for each in workers))
    asleep, *awake = workers
    asleep.stop()
    assert secret in topic_bytes(kafka, topics[0]) and stored_by(secret, asleep)

    until(lambda: awake[0].post("/api/erasures", ERASURE).status == 200)
    until(lambda: not stored_by(secret, *awake))

    later = []

    def forgotten() -> bool:
        later.append(customers(1, "bob"))
        awake[0].send(later[-1])  # the cleaner passes over a segment until a later one has begun
        records = consume(kafka, topics[0])
        return all(each.value for each in records if b"/" in each.key and each.partition == 1)

    until(lambda: not any(secret in topic_bytes(kafka, topic) for topic in topics), 150)
    until(forgotten, 90)
    until(lambda: runs(awake[0]) == 21 + len(later))
    wanted = answers(awake[0])
    for each in awake:
        each.stop()
    age(kafka, prefix)
    assert answers(asleep.start()) == wanted
    assert not stored_by(secret, *workers)
    assert "missed deletions" in asleep.log.read_text() and has_no_faults(*workers)


@pytest.mark.slow
def test_transactions_are_read_after_compaction_has_emptied_their_markers(kafka, prefix):
    hasty = {"segment.ms": "100", "min.cleanable.dirty.ratio": "0", "delete.retention.ms": "0"}

    async def read() -> dict[bytes, bytes]:
        async with puller({"bootstrap_servers": kafka}, prefix) as source:
            ends = await source.ends()
            batches = source.batches(dict.fromkeys(ends, 0), ends)
            return {each.key: each.value async for records, _ in batches for each in records}

    async def check() -> None:
        async with connect(KafkaSettings(bootstrap=kafka), 30) as admin:
            await admin.create_topics([NewTopic(prefix, 1, 1, topic_configs=hasty | {"cleanup.policy": "compact"})])
        async with AIOKafkaProducer(bootstrap_servers=kafka, transactional_id=prefix) as replaced:
            await replaced.begin_transaction()
            await replaced.send_and_wait(prefix, b"never committed", b"other key")
            async with AIOKafkaProducer(bootstrap_servers=kafka, transactional_id=prefix):
                pass
        async with AIOKafkaProducer(bootstrap_servers=kafka) as producer:
            for turn in range(30):
                await producer.send_and_wait(prefix, b"%d" % turn, b"key")
                await asyncio.sleep(0.3)
                assert await read() == {b"key": b"%d" % turn}

    asyncio.run(check())


@pytest.mark.slow
def test_a_worker_says_that_it_is_catching_up_and_what_it_has_missed(serve, kafka, prefix):
    worker = serve("--kafka", kafka, config=settings(prefix))
    worker.send(customers(20, "bob"))
    until(lambda: runs(worker) == 20)
    worker.stop()
    shutil.copytree(worker.data_dir, stale := worker.directory / "stale")
    worker.start().send(customers(10, "bob"))
    until(lambda: runs(worker) == 30)
    worker.stop()
    shutil.rmtree(worker.data_dir)
    stale.rename(worker.data_dir)
    with closing(sqlite3.connect(worker.data_dir / "history.db")) as db:
        db.execute("BEGIN IMMEDIATE")  # which holds the loading up
        worker.start()
        for path in ("/api/runs", "/api/costs", "/", "/runs", "/audit"):
            got = until(
                lambda path=path: (got := worker.get(path)).status == 503 and b"catching up" in got.body and got
            )
            assert b"Detection and kills go on" in got.body
    assert runs(worker) == 30

    worker.stop()
    produce(kafka, f"{prefix}.summaries", [b"never read"] * 3)
    age(kafka, prefix)
    worker.start().send(customers(1, "bob"))
    until(lambda: "records passed the topic's retention" in worker.get("/api/dead-letters").body.decode())


HOLD_BACK_RUNS = """
import asyncio
from pathlib import Path

from spanwatch.detectors import Detector
from spanwatch.history.replica.tables import RUNS
from spanwatch.streams.kafka.history.copy import HistoryCopy

apply = HistoryCopy._apply


async def apply_slowly(self, shelf, *others):
    while shelf == RUNS and not Path("go on").exists():
        await asyncio.sleep(0.1)
    return await apply(self, shelf, *others)


HistoryCopy._apply = apply_slowly


class Slow(Detector):
    def on_close(self, run):
        return None
"""


@pytest.mark.slow
def test_totals_are_served_before_the_runs_are_loaded_and_an_idle_worker_publishes_nothing(
    serve, kafka, prefix, tmp_path
):
    config = settings(prefix, "retention_hours = 0.005")  # so that it may publish every 2 s
    first = serve("--kafka", kafka, config=config)
    first.send(customers(20, "bob"))
    until(lambda: runs(first) == 20)
    first.stop()
    (tmp_path / "slow.py").write_text(HOLD_BACK_RUNS)
    worker = serve("--kafka", kafka, "--detector", "slow:Slow", config=config)
    costs = until(lambda: (got := worker.get("/api/costs?since=all&by=user")).status == 200 and got)
    assert (costs.json()["total"]["runs"], costs.headers["Spanwatch-History"]) == (20, "catching up")
    assert [worker.get(path).status for path in ("/api/runs", "/runs", "/api/audit", "/audit")] == [503, 503, 200, 200]
    assert b"history is catching up" in worker.get("/audit").body
    assert "catching up" in worker.cli("audit").stderr
    (worker.directory / "go on").touch()
    assert len(answer(worker, "/api/runs")["runs"]) == 20

    def stays_the_same() -> bool:
        before = topic_bytes(kafka, f"{prefix}.history")
        time.sleep(7)
        return topic_bytes(kafka, f"{prefix}.history") == before

    until(stays_the_same, 30)


@pytest.mark.slow
def test_without_transactions_history_goes_on_and_says_that_it_is_not_safe(serve, prefix, tmp_path):
    with Broker(tmp_path / "kafka", {"transaction.state.log.replication.factor": "3"}) as broker:
        worker = serve("--kafka", broker.address, config=settings(prefix))
        worker.send(customers(20, "bob"))
        until(lambda: runs(worker) == 20)
        assert b"transaction.state.log.replication.factor" in worker.get("/").body
        broker.stop()
        broker.properties.clear()
        broker.start()
        until(lambda: b"bob" in topic_bytes(broker.address, f"{prefix}.history"), 90)
        assert b"transaction.state.log" not in worker.get("/").body and runs(worker) == 20


@pytest.mark.slow
def test_without_transactions_an_erasure_reaches_every_file_and_the_recordings_topic(serve, prefix, tmp_path):
    config = settings(prefix, "retention_hours = 0.005")
    with Broker(tmp_path / "kafka", {"transaction.state.log.replication.factor": "3"}) as broker:
        former = serve("--kafka", broker.address, config=config)
        former.send(recorded_run() + customers(20, "alice-secret", "bob"))
        until(lambda: runs(former) == 21 and list(former.data_dir.glob("*.recordings/*")))
        former.stop()
        other = serve("--kafka", broker.address, config=config)
        former.start()
        until(lambda: other.post("/api/erasures", ERASURE).status == 200)
        until(lambda: not stored_by(b"alice-secret", former, other))
        until(
            lambda: not any({each.key: each.value for each in consume(broker.address, f"{prefix}.recordings")}.values())
        )
        assert has_no_faults(former, other)
        for each in (former, other):
            each.kill()


@pytest.mark.slow
def test_a_history_topic_that_refuses_its_records_is_named_on_every_page(serve, kafka, prefix):
    async def create() -> None:
        config = {"cleanup.policy": "compact", "max.message.bytes": "300"}
        async with connect(KafkaSettings(bootstrap=kafka), 30) as admin:
            await admin.create_topics([NewTopic(f"{prefix}.history", len(SHELVES), 1, topic_configs=config)])

    asyncio.run(create())
    worker = serve("--kafka", kafka, config=settings(prefix))
    worker.send(customers(20, "bob"))
    until(lambda: b"MessageSizeTooLargeError" in worker.get("/").body, 60)
    assert runs(worker) == 20 and has_no_faults(worker)


@pytest.mark.slow
@pytest.mark.parametrize("turn", ["first", "last", "last, beside the control process"])
def test_the_file_of_0_1_0_is_carried_over_whenever_its_worker_is_upgraded(turn, serve, kafka, prefix, tmp_path):
    config = settings(prefix).replace("[recording]\notlp = true\n", "")
    old = serve("--kafka", kafka, config=config, env={"PYTHONPATH": str(source_of("0.1.0", tmp_path))})
    old.send(customers(30, "alice-secret", "bob"))
    assert old.post("/api/silences", WHO | {"seconds": 3600, "match": {"agent": "noisy"}}).status == 201
    until(lambda: runs(old) == 30)
    time.sleep(2)  # for the checkpoint
    age(kafka, prefix)
    old.send(customers(10, "bob"))  # the topics have these too
    until(lambda: runs(old) == 40)
    assert old.stop() == 0
    old.env.pop("PYTHONPATH")

    first = old.start() if turn == "first" else serve("--kafka", kafka, config=config)
    first.send(customers(5, "bob"))
    until(lambda: runs(first) == (45 if turn == "first" else 15))
    assert first.post("/api/erasures", ERASURE).status == 200
    if turn == "last":
        first.stop()
    if turn != "first":
        old.start()
    until(lambda: runs(old) == 45 and not list(old.data_dir.glob("*earlier*")), 90)
    assert not stored_by(b"alice-secret", old, first)
    assert b"alice-secret" not in topic_bytes(kafka, f"{prefix}.history.carried")
    for each in (old, first):
        each.stop()
    age(kafka, prefix)
    empty = serve("--kafka", kafka, config=config)
    assert (runs(empty), len(answer(empty, "/api/runs?limit=100")["runs"])) == (45, 30)
    assert b"noisy" in empty.get("/api/audit").body and has_no_faults(old, first, empty)
