"""`serve --kafka` on a real broker."""

import asyncio
import json
import time

from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete

from spanwatch.control.records import FindingRecord
from spanwatch.streams.kafka.outgoing import RECORDS
from spanwatch.testing import Trace
from tests.support import forked, workload
from tests.support.broker import Broker
from tests.support.samples import capture, consume, healthy, looping, produce, protobuf_of
from tests.support.waiting import until
from tests.support.workload import Workload, ids_of, stored_runs, totals_of

BRIEF_GRACE = "[runs]\ngrace_seconds = 1\n"


def create_topic(kafka: str, name: str, partitions: int) -> None:
    async def create() -> None:
        admin = AIOKafkaAdminClient(bootstrap_servers=kafka)
        await admin.start()
        # Or the broker may delete records with old timestamps before a worker has read them.
        await admin.create_topics([NewTopic(name, partitions, 1, topic_configs={"retention.ms": "-1"})])
        await admin.close()

    asyncio.run(create())


def findings(kafka: str, prefix: str) -> list[FindingRecord]:
    records = [each for record in consume(kafka, f"{prefix}.findings") for each in RECORDS.unpack(record.value)]
    return [each for each in records if isinstance(each, FindingRecord)]


def test_two_workers_share_unkeyed_records(serve, kafka, prefix, receiver):
    create_topic(kafka, f"{prefix}.in", 5)
    produce(kafka, f"{prefix}.in", [(before := looping("before our time")).protobuf()])
    workers = [serve("--kafka", kafka, "--webhook", receiver.url, config=BRIEF_GRACE, wait=False) for _ in range(2)]
    for worker in workers:
        worker.wait_ready()
    (good, good_spans), (bad, bad_spans) = capture("healthy"), capture("loop")
    records = [b"\xffjunk", *map(protobuf_of, good_spans + bad_spans[:-1]), b"{}", b""]
    # The topic keeps its producers' timestamps, and this one's clock is a year slow.
    produce(kafka, f"{prefix}.in", records, time.time() - 3e7, compression_type="zstd")

    offers = [worker.signal(bad, 60, "kill") for worker in workers]
    (signal,) = {json.dumps({key: offer[key] for key in offer if key != "ttl"}) for offer in offers}
    on_the_topic = until(lambda: [r for r in consume(kafka, f"{prefix}.signals") if b'"kill"' in r.value])
    assert [(record.key.decode(), json.loads(record.value)) for record in on_the_topic] == [(bad, json.loads(signal))]
    assert all(worker.metric("spanwatch_spans_total", source="kafka") for worker in workers)
    for worker in workers:  # either answers for the console
        until(lambda worker=worker: [run["trace_id"] for run in stored_runs(worker)] == [good])
        assert f"{prefix}.in[" in worker.cli("dead-letters").stdout
    assert {(body["incident_id"], body["detector"]) for body in receiver.wait()} == {
        (receiver.bodies()[0]["incident_id"], "loop")
    }
    assert workers[0].signal(good) is workers[0].signal(before.trace_id) is None

    # An order given to one holds on both, and so do the spans that one takes on its port.
    going = [Trace("ordered").model() for _ in range(12)]
    workers[0].send(b"".join(trace.protobuf() for trace in going))
    assert workers[1].cli("kill", "--agent", "ordered", "--reason", "why not").returncode == 0
    assert all(workers[0].signal(trace.trace_id, 30) for trace in going)
    assert [worker.stop() for worker in workers] == [0, 0]
    assert not any("Traceback" in worker.log.read_text() for worker in workers)


def test_a_backlog_gives_the_findings_of_replay_and_no_stale_kill(
    serve, kafka, prefix, receiver, tmp_path, monkeypatch
):
    (tmp_path / "crowd.py").write_text(workload.DETECTORS)
    monkeypatch.syspath_prepend(tmp_path)
    create_topic(kafka, f"{prefix}.in", 4)
    server = serve("--kafka", kafka, "--webhook", receiver.url, *workload.FLAGS)
    server.stop()
    load, now = Workload(400, seed=2, at_once=40), time.time()
    for number, at in enumerate(range(0, len(load.requests), 2)):
        produce(kafka, f"{prefix}.in", load.requests[at : at + 2], now - 7200 + 2 * number)
    server.start()
    totals, wanted = load.replayed()
    until(lambda: totals_of(stored_runs(server)) == totals)
    assert ids_of(findings(kafka, prefix)) == ids_of(wanted)
    assert {found.withheld for found in findings(kafka, prefix) if found.action == "kill"} == {"stale"}
    assert not consume(kafka, f"{prefix}.signals")
    assert len(receiver.requests) <= 3


def test_an_outage_spends_no_time_budget_but_input_that_was_deleted_meanwhile_raises_an_alert(
    serve, kafka, prefix, receiver
):
    create_topic(kafka, f"{prefix}.in", 1)
    config = BRIEF_GRACE + "[detectors.budget]\nrun = { seconds = 600 }"
    server = serve("--kafka", kafka, "--webhook", receiver.url, config=config)
    began = time.time() - 476  # it is warned after 480 s
    trace = Trace("punctual", start=began).model(seconds=476)
    server.send(trace.protobuf())
    assert server.stop() == 0
    produce(kafka, f"{prefix}.in", [healthy().protobuf() for _ in range(3)])

    async def delete() -> None:
        admin = AIOKafkaAdminClient(bootstrap_servers=kafka)
        await admin.start()
        await admin.delete_records({TopicPartition(f"{prefix}.in", 0): RecordsToDelete(2)})
        await admin.close()

    asyncio.run(delete())
    time.sleep(max(0.0, began + 480 - time.time()))
    server.start()
    [alert] = receiver.wait(detector="server")
    assert f"deleted 2 records of {prefix}.in[0]" in alert["summary"]
    server.send(trace.end().protobuf(slice(1, None)))
    until(lambda: {run["agent"] for run in stored_runs(server)} == {"punctual", healthy().agent})
    assert [each.detector for each in findings(kafka, prefix) if each.action != "record"] == ["server"]


def test_an_absent_broker_gives_503_and_its_return_is_noticed(serve, tmp_path, hurry):
    hurry("kafka.host", WRITE_SECONDS=3)
    hurry("kafka.worker", WRITE_SECONDS=3)
    with Broker(tmp_path / "kafka") as broker:
        server, trace = serve("--kafka", broker.address), looping()
        server.send(trace.protobuf(slice(6)))
        broker.stop()
        answer = server.request("POST", "/v1/traces", healthy().json(), {"Content-Type": "application/json"})
        assert (answer.status, answer.headers["Retry-After"]) == (503, "1")
        until(lambda: not server.ready())
        assert server.get("/healthz").status == 200
        broker.start()
        server.wait_ready().send(trace.protobuf(slice(6, None)))
        assert server.signal(trace.trace_id, 60, "kill")


def test_topics_can_be_made_ahead_and_a_wrong_partition_count_is_explained(serve, kafka, prefix, tmp_path):
    def config(partitions: int) -> str:
        names = f"prefix = '{prefix}'\ninput_topic = '{prefix}.in'"
        return f"[kafka]\n{names}\ncreate_topics = false\npartitions = {partitions}"

    def refusal(partitions: int) -> str:
        server = serve("--kafka", kafka, config=config(partitions), wait=False)
        assert server.process.wait(100) == 1
        return server.log.read_text()

    assert "these topics are missing" in refusal(2)
    (tmp_path / "two.toml").write_text(config(2))
    assert forked.spanwatch("topics", "--create", "--kafka", kafka, "--config", tmp_path / "two.toml").returncode == 0
    assert f"{prefix}.steps has 2 partitions and needs 4" in refusal(4)

    server = serve("--kafka", kafka, config=config(2))
    produce(kafka, f"{prefix}.steps", [b"\x02from the future"])
    assert server.process.wait(100) == 1
    assert "from a newer spanwatch" in server.log.read_text()


STUMBLE = """
from aiokafka.errors import NodeNotReadyError

from spanwatch.detectors import Detector
from spanwatch.streams.kafka.intake import KafkaIntake
from spanwatch.streams.kafka.notices import Notices

failed = set()


def fail_once(owner, name):
    async def fail(*given):
        if name in failed:
            return await method(*given)
        failed.add(name)
        print("the broker is not ready", flush=True)
        raise NodeNotReadyError

    method = getattr(owner, name)
    setattr(owner, name, fail)


fail_once(Notices, "catch_up")
fail_once(Notices, "follow")
fail_once(KafkaIntake, "run")


class Stumble(Detector):
    def on_close(self, run):
        return None
"""


def test_a_worker_outlasts_a_broker_that_fails_during_its_start(serve, kafka, tmp_path):
    (tmp_path / "stumble.py").write_text(STUMBLE)
    server = serve("--kafka", kafka, "--detector", "stumble:Stumble")
    server.send((trace := looping()).protobuf())
    assert server.signal(trace.trace_id, 60, "kill")
    assert server.log.read_text().count("the broker is not ready") == 3
