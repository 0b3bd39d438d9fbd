"""A scripted day of a Kafka cluster on the log in memory, and what came of it."""

from collections import defaultdict
from typing import Any

import msgspec

from spanwatch.control.records import AnyRecord, Command, FindingRecord, Incident, Receipt, Signal
from spanwatch.detectors import Detector, FleetDetector, Summary, state
from spanwatch.settings import Settings
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.outgoing import RECORDS, SUMMARIES
from spanwatch.streams.kafka.partitions.fleet import FleetPartition
from tests.support.memory_cluster import ALERTS_TOPIC, MemoryCluster

START = 1.8e9


class Clock:
    """In place of the server's clock."""

    now = START

    def __call__(self) -> float:
        return self.now


class Tally(FleetDetector):
    """Adds up all that it hears, so that anything lost or counted twice shows."""

    per_agent = False
    steps: int = state(0)
    runs: int = state(0)
    reports: int = state(0)

    def on_step(self, fleet, step):
        self.steps += 1

    def on_close(self, fleet, run):
        self.runs += 1
        fleet.publish(self.runs)

    def on_report(self, fleet, value):
        self.reports += 1


class Noise(FleetDetector):
    per_agent = False

    def on_report(self, fleet, value):
        pass


class Fickle(Detector):
    """How much it reports depends on kills and published values, which a replay need not find as they were."""

    companions = (Noise, Tally)

    def on_step(self, run, step):
        for _ in range(run.killed + (run.published(Tally) or 0) % 3):
            run.report(Noise, "", None)
        run.report(Tally, "", None)
        run.report(Tally, "", None)


def settings(partitions: int = 2, **more: Any) -> Settings:
    return Settings.model_validate(
        {
            "load": [f"{__name__}:Fickle"],
            "kafka": {"bootstrap": "127.0.0.1:1", "partitions": partitions},
            "runs": {"grace_seconds": 1, "idle_seconds": 20},
            "alerts": {"destinations": {"topic": {"type": "kafka", "topic": ALERTS_TOPIC}}},
            "detectors": {"budget": {"session": {"usd": 1e6}}},
        }
        | more
    )


class Day:
    """Writes input to the log as workers' ports do, and reads the output from it."""

    def __init__(self, cluster: MemoryCluster, clock: Clock) -> None:
        self.cluster, self.clock, self.topics = cluster, clock, cluster.topics
        self.now = START  # of the input. The wall clock is ahead of it while there is a backlog.

    def send(self, body: bytes) -> None:
        steps = self.cluster.workers[0].host.context.intake.protobuf(body, self.now).steps
        self.append(outgoing.steps(self.topics, steps, sent=0.0))

    def wait(self, seconds: float) -> None:
        self.now += seconds
        self.clock.now = max(self.clock.now, self.now)
        self.append([outgoing.tick(self.topics, number, self.now) for number in range(self.topics.partitions)])

    def order(self, verb: Any, seconds: float = 3600, **target: str) -> None:
        self.wait(0.01)
        order = Command(
            id=f"{verb} {self.now}",
            verb=verb,
            author="ops",
            reason="",
            time=self.now,
            until=self.now + seconds,
            **target,
        )
        self.say(order)

    def say(self, record: AnyRecord) -> None:
        if isinstance(record, Receipt):
            self.append([*outgoing.findings(self.topics, [record]), *outgoing.said(self.topics, record)])
        else:
            stored = self.cluster.log.append(outgoing.OutgoingRecord(self.topics.commands, RECORDS.pack([record])))
            self.append(outgoing.said(self.topics, record, stored.offset))

    def append(self, records: list[outgoing.OutgoingRecord]) -> None:
        for record in records:
            self.cluster.log.append(record)

    def records(self, kind: type) -> list[Any]:
        stored = self.cluster.log.read(self.topics.findings)
        return [record for each in stored for record in RECORDS.unpack(each.value) if isinstance(record, kind)]

    def findings(self, scope: str) -> dict[str, tuple[Any, ...]]:
        said = defaultdict(set)
        for each in self.records(FindingRecord):
            if each.scope == scope:
                # An order takes effect at whichever span the run has reached when it is heard.
                moment = None if each.detector == "operator" else (each.span_id, each.time)
                said[each.id].add((each.detector, each.action, each.trace_id, each.summary, moment))
        assert all(len(versions) == 1 for versions in said.values()), "one id stands for two findings"
        return {id: versions.pop() for id, versions in said.items()}

    def signals(self) -> list[Signal]:
        return [msgspec.json.decode(each.value, type=Signal) for each in self.cluster.log.read(self.topics.signals)]

    def summaries(self) -> list[Summary]:
        """Of each run, the newest is last."""
        said = [run for each in self.cluster.log.read(self.topics.summaries) for run in SUMMARIES.unpack(each.value)[0]]
        return sorted(said, key=lambda run: (run.revision, run.kill_revision))

    def runs(self) -> dict[str, Summary]:
        """The newest summary of each, as history keeps them."""
        return {run.trace_id: run for run in self.summaries()}

    def incidents(self) -> dict[str, Incident]:
        said = [one for each in self.cluster.log.read(self.topics.summaries) for one in SUMMARIES.unpack(each.value)[1]]
        return {each.id: each for each in said if isinstance(each, Incident)}

    def messages(self) -> list[Any]:
        return [msgspec.json.decode(each.value) for each in self.cluster.log.read(ALERTS_TOPIC)]

    def fleets(self) -> dict[tuple[str, str, str], Any]:
        partitions = [each for worker in self.cluster.workers for each in worker.host.owned.of(FleetPartition)]
        return {key: instance for each in partitions for key, instance in each.stage.instances.items()}
