"""Whoever owns a partition when an erasure comes, and whoever takes it over later, the value leaves Kafka's state."""

import asyncio
import random

import pytest

from spanwatch.control.erasures import ERASED, digest_of
from spanwatch.control.records import Command, Erasure, Silence, digest
from spanwatch.streams.kafka import outbound, outgoing
from spanwatch.streams.kafka.outgoing import RECORDS
from spanwatch.streams.kafka.partitions import base
from spanwatch.streams.kafka.partitions.alerts import AlertsPartition
from spanwatch.streams.kafka.partitions.runs import RunPartition
from spanwatch.streams.kafka.topics import state_of
from spanwatch.testing import Trace
from tests.hosts.crashes import START, Clock, Day, settings
from tests.hosts.test_crashes import stumble
from tests.support.memory_cluster import MemoryCluster, let_tasks_run
from tests.support.samples import healthy, looping

CANARY = "QZXJKVWY"  # no part of it occurs elsewhere, so compression leaves its first mention whole
USERS = {"erased": (f"{CANARY}-user", f"{CANARY}-chat"), "other": ("bob", "bobs-chat")}
BUDGETS = {"session": {"usd": 1e6}, "periods": [{"period": "day", "per": "user", "steps": 30}], "action": "notify"}
DAY = 86400


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("spanwatch.common.clock.now", clock := Clock())
    monkeypatch.setattr(outbound, "RETRY_SECONDS", 0)
    monkeypatch.setattr(base, "LINGER_SAVES", 1)
    return clock


def live_in(cluster: MemoryCluster, word: str) -> set[str]:
    """The compacted topics in which compaction would leave the word."""
    compacted = [topic for topic in cluster.topics.all if topic.is_compacted]
    tables = [(topic.name, cluster.log.table(topic.name, n)) for topic in compacted for n in range(topic.partitions)]
    return {name for name, table in tables if any(word.encode() in key + value for key, value in table.items())}


def begin(day: Day, user: str, session: str) -> Trace:
    """A user's finished, killed and open runs, a spare and a silence. Returns the open run, which will loop."""
    options = {"start": START - 60, "dimensions": {"user": user, "session": session}}
    day.send(healthy(**options).protobuf())
    day.send(looping(f"agent {len(user)}", 16, **options).protobuf())
    day.wait(0.1)
    said = {"author": "ann", "reason": f"{user} asked", "time": day.now, "until": day.now + 9 * DAY}
    day.say(Command(id=f"spare {len(user)}", verb="spare", session=session, **said))
    silence = Silence(id=f"silence {len(user)}", match={"dimension.user": user, "detector": "stall"}, **said)
    day.cluster.log.append(outgoing.OutgoingRecord(day.topics.findings, RECORDS.pack([silence])))
    day.send((going := looping(turns=16, **options)).protobuf(slice(2)))
    return going


def order_to_erase(day: Day) -> Erasure:
    user, session = USERS["erased"]
    return Erasure("e", "user", digest("user", user), "dpo", day.now, [digest_of("session", session)])


async def take_over(cluster: MemoryCluster, rng: random.Random) -> None:
    for worker in cluster.workers:
        await stumble(worker, rng)
    victim = rng.choice(cluster.workers)
    topics = victim.host.notices.topics
    successor = cluster.replace(victim, rng.sample(topics, len(topics)))
    for _ in range(rng.choice([0, 3])):  # it was only paused
        await stumble(rng.choice([victim, successor]), rng)
    await victim.crash()


async def settle(cluster: MemoryCluster) -> None:
    for _ in range(6):  # a sweep takes several checkpoints
        await cluster.settle()


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))])
def test_an_erasure_holds_through_any_takeovers(clock, seed):
    asyncio.run(erase_among_takeovers(clock, seed))


async def erase_among_takeovers(clock: Clock, seed: int) -> None:
    rng = random.Random(seed)
    async with MemoryCluster(settings(detectors={"budget": BUDGETS}), seed, workers=3) as cluster:
        day, topics = Day(cluster, clock), cluster.topics
        going = [begin(day, *names) for names in USERS.values()]
        day.wait(2)
        await settle(cluster)
        stages = {f"{topic}.state" for topic in cluster.kinds}
        assert live_in(cluster, CANARY) == {*stages, topics.thresholds}

        absent = rng.choice(cluster.workers)  # nobody owns its partitions until the order has aged out
        await absent.crash()
        cluster.workers.remove(absent)
        day.send(healthy(start=START - 60, dimensions={"user": USERS["erased"][0]}).protobuf())
        day.wait(1)
        day.say(order_to_erase(day))
        for _ in range(rng.randrange(4)):
            await take_over(cluster, rng)
        if not absent.host.owned.of(AlertsPartition):  # else there is no control process, and no page to erase from
            await settle(cluster)
            cluster.log.expire(topics.commands)
        cluster.workers.append(absent)
        cluster.replace(absent)

        for at in range(0, 32, 8):  # both go on, and their first spans come again
            for trace in going:
                day.send(trace.protobuf(slice(at, at + 8)))
            day.wait(1)
            await take_over(cluster, rng)
        await settle(cluster)
        cluster.log.expire(topics.commands)
        await cluster.restart()
        await settle(cluster)

        assert live_in(cluster, CANARY) == set()
        assert live_in(cluster, "bob") == {*stages, topics.thresholds}
        runs = {
            key: run
            for w in cluster.workers
            for p in w.host.owned.of(RunPartition)
            for key, run in p.stage.open.items()
        }
        assert [(runs[each.trace_id].actions["loop"], runs[each.trace_id].killed) for each in going] == [
            ("kill", False)
        ] * 2
        for worker in cluster.workers:
            assert sorted(order.reason for order in worker.host.orders.commands()) == [ERASED, "bob asked"]
            assert CANARY not in repr(worker.host.published)
            for control in worker.host.owned.of(AlertsPartition):
                assert sorted(silence.reason for silence in control.alerts.silences.active) == [ERASED, "bob asked"]


@pytest.mark.parametrize("aged_out", [False, True])
def test_an_order_that_was_lifted_stays_lifted(clock, aged_out):
    assert asyncio.run(paused_after_a_restart(clock, aged_out)) == ["two"]


async def paused_after_a_restart(clock: Clock, aged_out: bool) -> list[str]:
    async with MemoryCluster(settings()) as cluster:
        day = Day(cluster, clock)
        for agent in "one", "two":
            day.order("pause", agent=agent)
        await cluster.settle()
        day.order("resume", agent="one")
        if aged_out:
            await cluster.settle()
            cluster.log.expire(cluster.topics.commands)
        await cluster.restart([cluster.topics.commands])
        return [order.agent for order in cluster.workers[0].host.orders.commands()]


def test_without_a_takeover_no_key_of_what_was_deleted_stays(clock):
    async def erase() -> set[str]:
        async with MemoryCluster(settings(detectors={"budget": BUDGETS})) as cluster:
            begin(day := Day(cluster, clock), *USERS["erased"])
            await settle(cluster)
            day.say(order_to_erase(day))
            await settle(cluster)
            return live_in(cluster, CANARY)

    assert asyncio.run(erase()) == set()


def test_what_a_paused_owner_writes_after_its_successor_has_swept_goes_at_the_next_rebalance(clock):
    async def erase() -> list[set[str]]:
        async with MemoryCluster(settings()) as cluster:
            day, [paused] = Day(cluster, clock), cluster.workers
            begin(day, *USERS["erased"])
            for partition in paused.host.owned.of(RunPartition):
                paused.consume(partition)
                paused.begin_saving(partition)
            successor = cluster.replace(paused)
            day.say(order_to_erase(day))
            await settle(cluster)
            for _ in range(5):
                for producer in paused.producers:
                    producer.deliver()
                await let_tasks_run()
            await paused.crash()
            await settle(cluster)
            before = live_in(cluster, CANARY)
            for partition in successor.partitions:
                keys = cluster.log.table(state_of(partition.topic), partition.number)
                assert not partition.checkpoint.overtaken(key.decode().partition("/")[2] for key in keys)
            await settle(cluster)
            return [before, live_in(cluster, CANARY)]

    assert asyncio.run(erase()) == [{"spanwatch.steps.state"}, set()]
