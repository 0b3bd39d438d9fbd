"""The records that a worker writes: the form of each, and the topic and partition that it goes to."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from spanwatch.common import clock
from spanwatch.common.formats import Format
from spanwatch.control.records import AnyRecord, Signal
from spanwatch.detectors.run import Summary
from spanwatch.engine.context import FleetKey
from spanwatch.engine.observation import Observation
from spanwatch.protocol.flag import Flag
from spanwatch.protocol.step import Step
from spanwatch.recording.parts import RecordingPart, encode_in_pieces, key_of_part
from spanwatch.streams.host import DeadLetter, own_trouble
from spanwatch.streams.kafka.topics import Topics, state_of

log = logging.getLogger(__name__)

T = TypeVar("T")

RECORD_BYTES = 900_000
ROLL = b"roll"
PEOPLE = -1  # the source of the observations that verdicts make


class OutgoingRecord(NamedTuple):
    topic: str
    value: bytes | None
    key: bytes | None = None
    partition: int | None = None


class Steps(Struct, array_like=True, gc=False):
    """Steps of the traces of one partition; or what someone has said about them; or a tick, which says that all
    input up to that time is ahead of it."""

    steps: list[Step]
    sent: float  # 0 for steps from our own ports, which nothing can overtake
    tick: float = 0.0
    said: AnyRecord | None = None  # an agent's receipt, or the copy of a record on the commands topic
    commands_offset: int = -1  # of that record
    outage: tuple[float, float] | None = None  # a worker could not hear between these times


class Observations(Struct, array_like=True, gc=False):
    source: int  # the steps partition, or PEOPLE
    observations: list[Observation]
    tick: float = 0.0
    outage: tuple[float, float] | None = None


STEPS: Format[Steps] = Format("a steps record", Steps)
OBSERVATIONS: Format[Observations] = Format("an observations record", Observations)
RECORDS: Format[list[AnyRecord]] = Format("a findings record", list[AnyRecord])
SUMMARIES: Format[tuple[list[Summary], list[AnyRecord]]] = Format(
    "a summaries record", tuple[list[Summary], list[AnyRecord]]
)
THRESHOLD: Format[Any] = Format("a threshold", Any)
DEAD_LETTER: Format[DeadLetter] = Format("a dead letter", DeadLetter)


def steps(topics: Topics, batch: Iterable[Step], sent: float) -> list[OutgoingRecord]:
    by_partition: defaultdict[int, list[Step]] = defaultdict(list)
    trace_id = ""
    for step in batch:
        if step.trace_id != trace_id:
            trace_id = step.trace_id
            same_partition = by_partition[topics.partition_of(trace_id)]
        same_partition.append(step)
    records = _spread(topics.steps, by_partition, lambda some: STEPS.pack(Steps(some, sent)))
    if any(len(record.value or b"") > RECORD_BYTES for record in records):
        raise OverflowError("a step is larger than a Kafka record")
    return records


def tick(topics: Topics, partition: int, watermark: float) -> OutgoingRecord:
    return OutgoingRecord(topics.steps, STEPS.pack(Steps([], clock.now(), watermark)), None, partition)


def outage(topics: Topics, numbers: Iterable[int], since: float) -> list[OutgoingRecord]:
    """Tells the stages of these partitions that this worker could not hear until now. `since` is 0 at its start."""
    times = since, clock.now()
    values = {
        topics.steps: STEPS.pack(Steps([], 0.0, outage=times)),
        topics.observations: OBSERVATIONS.pack(Observations(PEOPLE, [], outage=times)),
    }
    return [OutgoingRecord(topic, value, None, number) for number in numbers for topic, value in values.items()]


def said(topics: Topics, record: AnyRecord, commands_offset: int = -1) -> list[OutgoingRecord]:
    """Gives an order or a receipt its place among the steps."""
    value = STEPS.pack(Steps([], 0.0, said=record, commands_offset=commands_offset))
    return [OutgoingRecord(topics.steps, value, None, partition) for partition in topics.partitions_for(record)]


def observations(topics: Topics, source: int, batch: list[Observation], tick: float = 0.0) -> list[OutgoingRecord]:
    """A tick goes on to the fleet partition that has the number of its source."""
    by_partition: defaultdict[int, list[Observation]] = defaultdict(list)
    for observation in batch:
        by_partition[topics.fleet_partition_of(observation.agent, observation.subject)].append(observation)
    records = _spread(topics.observations, by_partition, lambda some: OBSERVATIONS.pack(Observations(source, some)))
    if tick:
        value = OBSERVATIONS.pack(Observations(source, [], tick))
        records.append(OutgoingRecord(topics.observations, value, None, source))
    return records


def to_agents(topic: str, news: Signal | Flag) -> OutgoingRecord:
    return OutgoingRecord(topic, msgspec.json.encode(news), news.trace_id.encode())


def recording(topics: Topics, part: RecordingPart) -> list[OutgoingRecord]:
    return [OutgoingRecord(topics.recordings, piece, key_of_part(part.trace_id)) for piece in encode_in_pieces(part)]


def findings(topics: Topics, batch: list[AnyRecord]) -> list[OutgoingRecord]:
    return _spread(topics.findings, {None: batch}, RECORDS.pack)


def loss(topics: Topics, topic: str, partition: int, count: int) -> list[OutgoingRecord]:
    """Raises the alarm about records that were deleted unread."""
    summary = f"Kafka deleted {count:,} records of {topic}[{partition}] before spanwatch had read them."
    log.error("%s", summary)
    advice = "Runs and costs of that time are incomplete. Give the topic a longer retention, or add workers."
    return findings(topics, [own_trouble("retention", "spanwatch has lost input", summary, advice, clock.now())])


def summaries(topics: Topics, batch: list[Summary]) -> list[OutgoingRecord]:
    return _spread(topics.summaries, {None: batch}, lambda some: SUMMARIES.pack((some, [])))


def incidents(topics: Topics, batch: list[AnyRecord]) -> list[OutgoingRecord]:
    return _spread(topics.summaries, {None: batch}, lambda some: SUMMARIES.pack(([], some)))


def threshold(topics: Topics, key: FleetKey, value: Any) -> OutgoingRecord:
    packed = None if value is None else THRESHOLD.pack(value)
    return OutgoingRecord(topics.thresholds, packed, msgspec.msgpack.encode(key))


def changelog(topic: str, partition: int, items: Mapping[str, bytes | None]) -> list[OutgoingRecord]:
    """The partitions of a topic share one table, so each key names its own."""
    state = state_of(topic)
    return [OutgoingRecord(state, value, f"{partition}/{key}".encode(), partition) for key, value in items.items()]


def rolls(topics: Topics) -> list[OutgoingRecord]:
    """A broker compacts only closed segments, and closes one only when a record comes. These delete nothing."""
    compacted = (topic for topic in topics.all if topic.is_compacted)
    return [OutgoingRecord(topic.name, None, ROLL, number) for topic in compacted for number in range(topic.partitions)]


def _spread(topic: str, by_partition: Mapping[Any, list[T]], pack: Callable[[list[T]], bytes]) -> list[OutgoingRecord]:
    return [
        OutgoingRecord(topic, value, None, partition)
        for partition, items in by_partition.items()
        for value in _packed(items, pack)
    ]


def _packed(items: list[T], pack: Callable[[list[T]], bytes]) -> Iterator[bytes]:
    """As few records as Kafka's limit on size allows, in order, because Faust costs about 100 µs a record."""
    if items:
        value = pack(items)
        if len(value) <= RECORD_BYTES or len(items) == 1:
            yield value
            return
        size = max(1, len(items) * RECORD_BYTES // len(value) * 3 // 4)
        for at in range(0, len(items), size):
            yield from _packed(items[at : at + size], pack)
