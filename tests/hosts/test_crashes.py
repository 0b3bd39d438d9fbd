"""The Kafka stages may crash anywhere and replay their log at any later time: the output is the same."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable
from functools import partial

import msgspec
import pytest

from spanwatch.control.kills import SIGNAL_SECONDS
from spanwatch.control.orders import STALE_SECONDS
from spanwatch.control.records import Erasure, FindingRecord, Receipt, digest
from spanwatch.detectors.plugin import faults
from spanwatch.streams import checkpoint
from spanwatch.streams.kafka import outbound, outgoing
from spanwatch.streams.kafka.partitions.runs import RunPartition
from spanwatch.testing import Trace
from tests.hosts.crashes import START, Clock, Day, settings
from tests.support.memory_cluster import MemoryCluster, MemoryWorker, let_tasks_run
from tests.support.samples import healthy, looping

SOON, LATE, NEXT_WEEK = 20, STALE_SECONDS + 100, 7 * 86400
Event = Callable[[Day], None]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Records and segments are small too, so that a crash can fall between the parts of one."""
    monkeypatch.setattr("spanwatch.common.clock.now", clock := Clock())
    monkeypatch.setattr(outgoing, "RECORD_BYTES", 1500)
    monkeypatch.setattr(checkpoint, "SEGMENT_BYTES", 3000)
    monkeypatch.setattr(checkpoint, "SWEEP_ITEMS", 3)
    monkeypatch.setattr(outbound, "RETRY_SECONDS", 0)
    faults.clear()
    yield clock
    assert not faults


def story(rng: random.Random, number: int) -> list[Event]:
    """What happens to one run, in order."""
    kind = rng.choice(["healthy", "healthy", "cut", "loop", "confirmed", "spared", "ordered"])
    options = {"seed": rng.random(), "start": START, "dimensions": {"session": f"s{number % 3}"}}
    if kind == "cut":
        trace = Trace("writer", **options).turn("read", {}, "a page").model(finish="length").end()
    else:
        trace = healthy(kind, **options) if kind in ("healthy", "ordered") else looping(kind, **options)
    size, spans = rng.randint(1, 6), len(trace.spans) - (kind == "ordered")
    parts = [trace.protobuf(slice(at, min(at + size, spans))) for at in range(0, spans, size)]
    events = [partial(Day.send, body=part) for part in parts for _ in range(rng.choice([1, 1, 1, 2]))]
    if kind in ("spared", "ordered"):
        events.append(partial(Day.order, verb="spare" if kind == "spared" else "kill", trace_id=trace.trace_id))
    if kind == "confirmed":
        events.append(
            partial(Day.send, body=trace.end(attributes={"spanwatch.killed": True}).protobuf(slice(-1, None)))
        )
    return events


def script(rng: random.Random) -> list[Event]:
    stories, events = [story(rng, number) for number in range(14)], []
    while stories := [each for each in stories if each]:
        events.append(rng.choice(stories[:6]).pop(0))
        if rng.random() < 0.3:
            events.append(partial(Day.wait, seconds=rng.choice([0.25, 0.5])))
    return [*events, partial(Day.wait, seconds=30)]


async def stumble(worker: MemoryWorker, rng: random.Random) -> None:
    """Some of a worker's work, with no promise that any of it is finished."""
    for _ in range(rng.randrange(12)):
        partition = rng.choice(worker.partitions)
        match rng.choices(["consume", "send", "save", "deliver", "fail", "notices"], [8, 5, 2, 8, 1, 3])[0]:
            case "consume":
                worker.consume(partition, rng.randint(1, 8))
            case "send":
                partition.send_output()
            case "save":
                worker.begin_saving(partition)
            case "deliver":
                rng.choice(worker.producers).deliver(rng.randint(1, 30))
            case "fail":
                rng.choice(worker.producers).deliver(1, lose_answers=True)
            case "notices":
                worker.read_notices(rng.choice(worker.host.notices.topics))
        await let_tasks_run()


async def live(events: list[Event], clock: Clock, seed: int = 0, delays: tuple[float, ...] = ()) -> Day:
    """With `delays`, a worker is replaced once for each, so much later. Some are only paused, and then write on."""
    clock.now, rng = START, random.Random(seed)
    crashes = dict(zip(rng.sample(range(len(events)), len(delays)), delays, strict=True))
    async with MemoryCluster(settings(), seed, workers=2) as cluster:
        day = Day(cluster, clock)
        for number, event in enumerate(events):
            event(day)
            if not delays:
                await cluster.settle(save=False)
                continue
            for worker in cluster.workers:
                await stumble(worker, rng)
            if number in crashes:
                victim, clock.now = rng.choice(cluster.workers), clock.now + crashes[number]
                successor = cluster.replace(victim, rng.sample(victim.host.notices.topics, 4))
                for _ in range(rng.choice([0, 0, 3])):
                    await stumble(rng.choice([victim, successor]), rng)
                await victim.crash()
        for _ in range(8):  # for the alerts that wait for a receipt, a lull or their turn
            await cluster.settle()
            clock.now += 6
        await cluster.restart()  # what is checked has been through a checkpoint
    return day


def counts(day: Day) -> dict:
    """What the fleet stage has heard, but for that which depends on kills."""
    fleets = day.fleets()
    of_good_runs = ("noise", "cost_baseline", "usually_empty", "usual_endings", "loop_habits")
    heard = {key: each.heard for key, each in fleets.items() if key[0] not in of_good_runs}
    spent = {
        key: [round(used, 6) for used in each.detector.used[:-1]]  # the last is when it was first charged
        for key, each in fleets.items()
        if key[0].startswith("session")
    }
    assert len(spent) == 3
    return {"heard": heard, "spent": spent, "tally": vars(fleets["tally", "", ""].detector)}


def check(day: Day, calm: Day, late: bool) -> None:
    assert counts(day) == counts(calm)
    assert day.findings("run") == calm.findings("run")
    runs, calm_runs = day.runs(), calm.runs()
    assert {id: (run.status, run.totals) for id, run in runs.items()} == {
        id: (run.status, run.totals) for id, run in calm_runs.items()
    }
    assert not any(worker.host.dead_letters for worker in day.cluster.workers)

    # A kill is the same signal, unless it is too old to be sent at all. A spare always has the last word.
    spared = {id for id, run in runs.items() if run.agent == "spared"}
    stale = {each.id for each in day.records(FindingRecord) if each.withheld == "stale"}
    assert late or not stale

    def sent(day: Day) -> set[bytes]:
        signals = [each for each in day.signals() if each.id not in stale and each.trace_id not in spared]
        return {each.id if each.detector == "operator" else msgspec.json.encode(each) for each in signals}

    assert sent(day) == sent(calm)
    assert not [id for id in spared for worker in day.cluster.workers if worker.host.signals.strongest(id)]
    if not late:
        assert {id: run.killed for id, run in runs.items()} == {id: run.killed for id, run in calm_runs.items()}

    def alerted(day: Day) -> Counter:
        """Incidents end by the wall clock. After a long outage, a loop that has grown worse is in a second one."""
        detectors = ["truncation"] if late else ["truncation", "loop"]
        incidents = [each for each in day.incidents().values() if each.detector in detectors]
        return Counter((each.agent, each.detector) for each in incidents for _ in range(each.count))

    assert alerted(day) == alerted(calm)
    opened = {(each["incident_id"], each["id"]) for each in day.messages() if each["event"] == "opened"}
    assert len(dict(opened)) == len(opened), "an incident was announced twice, under two ids"
    assert late or set(dict(opened)) == set(day.incidents())


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))])
def test_crash_anywhere_replay_at_any_later_time(seed, clock):
    events = script(random.Random(seed))
    calm = asyncio.run(live(events, clock))
    assert calm.signals()
    assert calm.messages()
    for delays in [(0, SOON) * 5, (0, SOON) * 3 + (LATE,), (0, SOON) * 3 + (NEXT_WEEK,)]:
        check(asyncio.run(live(events, clock, seed, delays)), calm, late=max(delays) > STALE_SECONDS)


def on_one_worker(test: Callable) -> Callable:
    """Runs an async test, which takes a Day and the wall clock's delay."""

    @pytest.mark.parametrize("delay", [SOON, LATE, SIGNAL_SECONDS + 100])
    def run(clock, delay):
        async def main() -> None:
            async with MemoryCluster(settings(partitions=1)) as cluster:
                await test(Day(cluster, clock), delay)

        asyncio.run(main())

    return run


async def crash_and_replay(day: Day, delay: float, *notices: str) -> None:
    day.clock.now += delay
    await day.cluster.restart(notices)
    await day.cluster.settle()


@on_one_worker
async def test_a_replayed_log_counts_no_run_twice(day, delay):
    """The killed run and the healthy one close at the same tick. A stale kill would add a run to the cost baseline."""
    day.send(looping("a").end(failed=True).protobuf() + healthy("a").protobuf())
    day.wait(10)
    await day.cluster.settle(save=False)
    await crash_and_replay(day, delay)
    fleets = day.fleets()
    assert (fleets["fuse", "a", ""].heard, fleets["tally", "", ""].detector.runs) == (2, 2)
    assert fleets["cost_baseline", "a", ""].heard == (1 if delay < SIGNAL_SECONDS else 2)


@on_one_worker
async def test_a_kill_that_went_out_is_the_same_kill_in_a_replay(day, delay):
    day.send((trace := looping()).protobuf())
    await day.cluster.settle(save=False)
    first = day.signals()
    day.order("pause", seconds=86400)
    await crash_and_replay(day, delay)
    assert first[-1].action == "kill"
    if delay < SIGNAL_SECONDS:
        assert day.signals() == first * 2
        assert not any(each.withheld for each in day.records(FindingRecord))
        assert day.runs()[trace.trace_id].killed
    else:  # its hour is over
        assert day.signals() == first


@pytest.mark.parametrize("first", ["signals", "commands"])
@pytest.mark.parametrize("saved", [False, True], ids=["replayed", "saved"])
@pytest.mark.parametrize("resumed", [False, True], ids=["spare stands", "spare lifted"])
@pytest.mark.parametrize("target", ["trace_id", "agent", "session"])
@pytest.mark.parametrize("killer", ["loop", "operator"])
def test_a_starting_worker_revives_no_withdrawn_kill(killer, target, resumed, saved, first, clock):
    trace = looping("shop", turns=8 if killer == "loop" else 1, dimensions={"session": "s1"})
    spare = {target: {"trace_id": trace.trace_id, "agent": "shop", "session": "s1"}[target]}

    async def main() -> None:
        async with MemoryCluster(settings(partitions=1)) as cluster:
            day = Day(cluster, clock)
            day.send(trace.protobuf())
            await cluster.settle(save=False)
            if killer == "operator":
                day.order("kill", trace_id=trace.trace_id)
                await cluster.settle(save=False)
            assert cluster.workers[0].host.signals.strongest(trace.trace_id).action == "kill"
            day.order("spare", **spare)
            if resumed:
                day.order("resume", **spare)
            await cluster.settle(save=saved)
            on_the_topic = day.signals()

            await crash_and_replay(day, SOON, getattr(day.topics, first))
            assert cluster.workers[0].host.signals.strongest(trace.trace_id) is None
            assert day.signals() == on_the_topic
            assert not day.runs()[trace.trace_id].killed
            assert {each.status for each in day.records(Receipt)} == {"withdrawn"}

    asyncio.run(main())


@on_one_worker
async def test_what_is_said_while_a_partition_has_no_owner_takes_effect(day, delay):
    spared, confirmed, ordered = looping(), looping(), Trace().model()
    erased = healthy(dimensions={"user": "alice"})
    day.send(b"".join(trace.protobuf() for trace in (spared, confirmed, ordered, erased)))
    day.wait(5)
    await day.cluster.settle()
    day.order("spare", trace_id=spared.trace_id)
    day.order("kill", trace_id=ordered.trace_id)
    day.say(Erasure(id="1", dimension="user", digest=digest("user", "alice"), author="ops", time=day.now))
    (kill,) = [each for each in day.signals() if each.trace_id == confirmed.trace_id and each.action == "kill"]
    day.say(Receipt(signal_id=kill.id, trace_id=confirmed.trace_id, status="stopped", time=day.now))
    day.send(confirmed.end().protobuf())
    day.wait(30)
    await crash_and_replay(day, delay)
    assert [day.runs()[trace.trace_id].killed for trace in (spared, confirmed, ordered)] == [False, True, True]
    (partition,) = day.cluster.workers[0].host.owned.of(RunPartition)
    assert erased.trace_id not in partition.stage.closed


@on_one_worker
async def test_no_checkpoint_passes_a_signal_that_has_not_been_written(day, delay):
    day.send(looping().protobuf())
    (worker,) = day.cluster.workers
    (partition,) = worker.host.owned.of(RunPartition)
    worker.consume(partition)
    worker.begin_saving(partition)
    for _ in range(5):
        await let_tasks_run()
        worker.host.wiring.bulk.producer.deliver()
    await crash_and_replay(day, delay)
    last_word = [each for each in day.records(FindingRecord) if each.action == "kill"][-1]
    assert last_word.withheld == ("stale" if delay > STALE_SECONDS else "")
    assert (last_word.id in [each.id for each in day.signals()]) != bool(last_word.withheld)


@on_one_worker
async def test_what_a_paused_worker_publishes_on_waking_is_put_right(day, delay):
    (paused,) = day.cluster.workers
    day.send(healthy().protobuf())
    day.wait(5)
    while not day.fleets():  # it is paused with a value on its way to the log
        await paused.work()
        paused.consume(paused.host.owned[day.topics.observations, 0])
    day.clock.now += delay
    successor = day.cluster.replace(paused)
    day.send(healthy().protobuf())
    day.wait(5)
    await day.cluster.settle()
    paused.host.owned[day.topics.observations, 0].send_output()
    await let_tasks_run()
    assert paused.host.wiring.bulk.producer.deliver()
    await paused.crash()
    await day.cluster.settle()
    assert successor.host.published["tally", "", ""] == 2
