"""A Kafka worker writes only when there is something to do, and shows an autoscaler only the lag that it has."""

import asyncio
import random
import time
from functools import partial

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient

from spanwatch.streams import checkpoint
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.commits import UNCOMMITTED_RECORDS
from spanwatch.streams.kafka.partitions.runs import RunPartition
from spanwatch.streams.kafka.topics import Topics
from spanwatch.streams.kafka.worker import needing_tick
from spanwatch.testing import Trace
from tests.hosts.crashes import START, Clock, Day, settings
from tests.hosts.test_crashes import counts, script
from tests.support.memory_cluster import MemoryCluster
from tests.support.samples import healthy, looping, produce
from tests.support.waiting import until

DAY_SECONDS = 86400


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("spanwatch.common.clock.now", clock := Clock())
    return clock


class SparingDay(Day):
    """Its ticks go only where a worker would send them."""

    lag = 0.0

    def wait(self, seconds: float) -> None:
        self.now += seconds
        self.clock.now = self.now + self.lag
        for worker in self.cluster.workers:
            numbers = needing_tick(worker.host.owned, self.now, self.lag)
            self.append([outgoing.tick(self.topics, number, self.now) for number in numbers])


async def pass_time(day: Day, *waits: float) -> None:
    for seconds in waits:
        day.wait(seconds)
        await day.cluster.settle()


def written(day: Day) -> int:
    return sum(len(day.cluster.log.read(topic.name)) for topic in day.topics.all)


@pytest.mark.parametrize("seed", range(2))
def test_the_ticks_that_are_left_out_would_have_done_nothing(seed, clock):
    events = script(random.Random(seed))

    async def live(kind: type[Day]) -> tuple:
        clock.now = START
        async with MemoryCluster(settings(), seed, workers=2) as cluster:
            day = kind(cluster, clock)
            for event in [*events, partial(Day.send, body=Trace(seed=1, start=START).end().protobuf())]:
                getattr(day, event.func.__name__)(**event.keywords)
                await cluster.settle(save=False)
            seen = [counts(day)]
            for seconds in (2, 30, 1000, DAY_SECONDS - 1100, 100, 7 * DAY_SECONDS, 40 * DAY_SECONDS):
                await pass_time(day, seconds)
                stages = [each for worker in cluster.workers for each in worker.host.owned.of(RunPartition)]
                kept = [{name: list(state.keys()) for name, state in each.state().items()} for each in stages]
                seen += [kept, day.findings("run"), day.findings("fleet"), set(day.fleets())]
            return seen, len(cluster.log.read(day.topics.steps))

    (always, all_records), (sparing, fewer_records) = asyncio.run(live(Day)), asyncio.run(live(SparingDay))
    assert sparing == always
    assert fewer_records < all_records


def test_idle_stages_write_nothing_even_when_a_sweep_is_due(clock, monkeypatch):
    async def main() -> None:
        async with MemoryCluster(settings()) as cluster:
            day = SparingDay(cluster, clock)
            day.send(healthy(start=START).protobuf())
            await pass_time(day, 1, 30)
            assert [run.status for run in day.runs().values()] == ["finished"]
            monkeypatch.setattr(checkpoint, "SWEEP_AFTER_SECONDS", 0)
            await pass_time(day, *[1] * 40)  # what had changed is swept once
            before = written(day)
            await pass_time(day, *[60] * 10)
            assert written(day) == before

    asyncio.run(main())


def test_steps_that_were_held_for_a_backlog_get_the_tick_that_frees_them(clock):
    async def main() -> None:
        async with MemoryCluster(settings(partitions=1)) as cluster:
            day = SparingDay(cluster, clock)
            (worker,) = cluster.workers
            day.lag = 10
            await pass_time(day, 1)
            steps = worker.host.context.intake.protobuf(looping().protobuf(), clock.now).steps
            day.append(outgoing.steps(day.topics, steps, sent=clock.now))
            await pass_time(day, 1)
            assert not day.signals()
            day.lag = 0
            await pass_time(day, 10)
            assert day.signals()

    asyncio.run(main())


def offsets(kafka: str, prefix: str) -> tuple[dict[TopicPartition, int], dict[TopicPartition, int]]:
    """The ends of all the cluster's partitions, and what its two groups have committed."""

    async def ask() -> tuple[dict, dict]:
        admin = AIOKafkaAdminClient(bootstrap_servers=kafka)
        await admin.start()
        try:
            topics = await admin.describe_topics([name for name in await admin.list_topics() if prefix in name])
            places = [TopicPartition(each["topic"], one["partition"]) for each in topics for one in each["partitions"]]
            groups = [await admin.list_consumer_group_offsets(f"{prefix}.{group}") for group in ("intake", "stages")]
        finally:
            await admin.close()
        async with AIOKafkaConsumer(bootstrap_servers=kafka) as consumer:
            return await consumer.end_offsets(places), {place: at.offset for one in groups for place, at in one.items()}

    return asyncio.run(ask())


def lag_for_keda(kafka: str, prefix: str, topic: str) -> int:
    """As its Kafka scaler adds it up. A partition with no commit counts as 1."""
    ends, committed = offsets(kafka, prefix)
    return sum(end - committed.get(place, end - 1) for place, end in ends.items() if place.topic == f"{prefix}.{topic}")


PATCH = """
from spanwatch.detectors import Detector
from spanwatch.streams.kafka import intake, reader, stages

{}


class Patch(Detector):
    def on_close(self, run):
        return None
"""


@pytest.fixture
def patched(serve, kafka, tmp_path):
    def start(code: str):
        (tmp_path / "patch.py").write_text(PATCH.format(code))
        return serve("--kafka", kafka, "--detector", "patch:Patch")

    return start


def test_an_idle_cluster_closes_its_silent_run_and_then_stops_writing(serve, kafka, prefix, hurry):
    hurry("kafka.reader", STEADY_SAVE_SECONDS=1)
    hurry("kafka.history.keeper", PUBLISH_SECONDS=1, ROUND_SECONDS=0.5)
    server = serve("--kafka", kafka, config="[runs]\nidle_seconds = 1")
    produce(kafka, f"{prefix}.in", [Trace().model().protobuf()])
    until(lambda: [run["status"] for run in server.get("/api/runs").json()["runs"]] == ["idle"])

    def nothing_is_written() -> bool:
        before = offsets(kafka, prefix)
        time.sleep(2)  # longer than any of its timers
        return offsets(kafka, prefix) == before

    until(lambda: lag_for_keda(kafka, prefix, "in") == lag_for_keda(kafka, prefix, "steps") == 0)
    until(nothing_is_written, 30)
    produce(kafka, f"{prefix}.in", [(trace := looping()).protobuf()])
    assert server.signal(trace.trace_id, 60, "kill")


def test_records_that_have_been_read_do_not_pass_for_lag(patched, kafka, prefix):
    """Here time alone commits nothing, as if the records came much faster than any interval."""
    server = patched("reader.COMMIT_SECONDS = intake.COMMIT_SECONDS = 3600")
    produce(kafka, f"{prefix}.in", [Trace().model().protobuf() for _ in range(1000)])
    until(lambda: server.metric("spanwatch_open_runs") == 1000)
    produce(kafka, f"{prefix}.steps", [outgoing.tick(Topics(settings().kafka), 0, 0.0).value] * 1000)
    for topic in ("in", "steps"):
        until(lambda topic=topic: lag_for_keda(kafka, prefix, topic) <= UNCOMMITTED_RECORDS)
        _, committed = offsets(kafka, prefix)
        assert sum(at for place, at in committed.items() if place.topic == f"{prefix}.{topic}") >= 900


STALL = """
import asyncio
from pathlib import Path

stages.STALLED_SECONDS = 12
take = reader.take


async def hang_once(consumer):
    if Path("hang").exists():
        Path("hang").unlink()
        await asyncio.Event().wait()
    return await take(consumer)


reader.take = hang_once
"""


@pytest.mark.slow
def test_quiet_is_no_stall_but_a_record_that_waits_is(patched):
    server = patched(STALL)
    time.sleep(20)
    (hang := server.directory / "hang").touch()
    until(lambda: not hang.exists())
    assert "restarting the stream stages" not in server.log.read_text()
    server.send((trace := looping()).protobuf())
    assert server.signal(trace.trace_id, 60, "kill")
    assert "no progress for 12 s" in server.log.read_text()
