"""After an erasure the value is in no page, answer, file or topic of a real server, and nothing else has changed."""

import asyncio
import html
import json
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import pytest
from aiokafka import AIOKafkaProducer

from spanwatch.control.records import Erasure, digest
from spanwatch.settings.sections import KafkaSettings
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.notices import STANDING
from spanwatch.streams.kafka.topics import Topics
from spanwatch.testing import Trace
from tests.support.receiver import Receiver
from tests.support.samples import consume, healthy, looping, produce
from tests.support.server import Server
from tests.support.waiting import until

CANARY = "QZXJKVWY"  # no part of it occurs elsewhere, so Snappy and LZ4 leave its first mention whole
ERASED, OTHER = f"{CANARY}-user", "张伟"
CONFIG = """
[runs]
grace_seconds = 0.5
idle_seconds = 3600
[alerts]  # so that time alone changes nothing
unheard_seconds = 3600
update_seconds = 3600
resolve_seconds = 3600
[detectors.stall]
enabled = false
[recording]
otlp = true
[detectors.budget]
session = { usd = 1000 }
periods = [{ period = "month", per = "user", steps = 38 }]
action = "notify"
"""
KAFKA = """
[kafka]
prefix = "{prefix}"
input_topic = "{prefix}.in"
partitions = 2
retention_hours = 0.002
[kafka.topic_config]
"retention.ms" = "{retention_ms}"
"segment.ms" = "1000"
[kafka.compacted_topic_config]
"max.compaction.lag.ms" = "1000"
"delete.retention.ms" = "{tombstones_ms}"
"""
AUDIT = "audit?limit=1000"  # looking at every page adds many reads of recordings to it
LISTS = ("runs", "incidents", AUDIT, "review", "verdicts", "silences", "commands", "budgets", "alerts/failed")


class Person:
    """A user with a finished run, a killed one, one whose kill is withheld, and one that is still going."""

    def __init__(self, user: str, agent: str) -> None:
        self.user, self.agent = user, agent
        self.start = time.time() - 60
        self.finished = healthy(agent, **self._options("done"))
        self.killed, self.spared = (looping(agent, **self._options(name)) for name in ("killed", "spared"))
        self.going = looping(agent, **self._options("spared"))

    def _options(self, session: str) -> dict[str, Any]:
        return {"start": self.start, "dimensions": {"user": self.user, "session": f"{self.user}-{session}"}}

    def act(self, server: Server, send: Callable[[bytes], None]) -> None:
        said = {"author": "ann", "reason": f"{self.user} asked for it", "seconds": 3600}
        orders = [
            {"verb": "spare", "session": f"{self.user}-spared"},
            {"verb": "pause", "session": f"{self.user}-done"},
            {"verb": "spare", "trace_id": self.finished.trace_id},
        ]
        for order in orders:
            assert server.post("/api/commands", said | order).status == 201
        match = {"dimension.user": self.user, "detector": "truncation"}
        assert server.post("/api/silences", said | {"match": match}).status == 201
        for trace in (self.finished, self.killed, self.spared):
            send(trace.protobuf())
        send(self.going.protobuf(slice(2)))

    def follow_up(self, server: Server) -> None:
        kill = until(lambda: server.signal(self.killed.trace_id, 5, "kill"))
        order = {"verb": "kill", "trace_id": self.killed.trace_id, "author": "ann", "reason": f"for {self.user}"}
        assert server.post("/api/commands", order).status == 201
        verdict = {"finding_id": kill["id"], "right": True, "author": "ann"}
        until(lambda: server.post("/api/verdicts", verdict).status == 201)

    @property
    def traces(self) -> list[Trace]:
        return [self.finished, self.killed, self.spared, self.going]


def answers(server: Server, people: Iterable[Person]) -> dict[str, bytes]:
    """Every page that a link leads to, and every answer of the API."""
    paths = server.get("/api/openapi.json").json()["paths"]
    described = [path for path, methods in paths.items() if "get" in methods and path.startswith("/api/")]
    traces = [trace.trace_id for person in people for trace in person.traces]
    queue = ["/", "/metrics", *(f"/api/costs?by={name}" for name in ("user", "session"))]
    queue += [f"/v1/signals/{trace}" for trace in traces]
    queue += {path.replace("{trace_id}", trace) for path in described for trace in traces}
    seen: dict[str, bytes] = {}
    for path in queue:
        if path not in seen:
            answer = server.get(path)
            assert answer.status < 500, (path, answer)
            seen[path] = answer.body
            queue += map(html.unescape, re.findall(r'<a [^>]*href="(/[^"?#]*)["?#]', answer.body.decode()))
    return seen


def places(workers: list[Server], people: Iterable[Person], word: str) -> set[str]:
    found = {path for path, body in answers(workers[0], people).items() if word.encode() in body}
    for path in (path for worker in workers for path in [worker.log, *worker.data_dir.rglob("*")]):
        with suppress(FileNotFoundError, IsADirectoryError):
            if word.encode() in path.read_bytes():
                found.add(path.name)
    return found


def topics_with(kafka: str, topics: Iterable[str], word: str) -> set[str]:
    def holds(record: Any) -> bool:
        return word.encode() in (record.key or b"") + (record.value or b"")

    return {topic for topic in topics if any(map(holds, consume(kafka, topic)))}


def about(server: Server, person: Person) -> list[Any]:
    """Each item of each list that names the person or their agent, and each of their runs."""

    def items(value: Any) -> list[Any]:
        """The innermost objects that are in a list."""
        if isinstance(value, list):
            return [item for each in value if isinstance(each, dict) for item in items(each) or [each]]
        return [item for each in value.values() for item in items(each)] if isinstance(value, dict) else []

    def theirs(item: Any) -> bool:
        return any(name in json.dumps(item, ensure_ascii=False) for name in (person.user, person.agent))

    listed = [item for name in LISTS for item in items(server.get(f"/api/{name}").json()) if theirs(item)]
    runs = [server.get(f"/api/runs/{trace.trace_id}").json() for trace in person.traces]
    # An incident is stamped each time that it is saved.
    return [*({key: value for key, value in item.items() if key != "time"} for item in listed), *runs]


def steady(server: Server, person: Person) -> list[Any]:
    seen: list[Any] = []

    def same_again() -> bool:
        time.sleep(0.7)
        seen.append(about(server, person))
        return len(seen) > 2 and seen[-3] == seen[-1]

    until(same_again, 60, "the server to settle")
    return seen[-1]


def erase(server: Server, user: str) -> None:
    assert server.post("/api/erasures", {"dimension": "user", "value": user, "author": "dpo"}).json()["done"]


def until_nowhere(find: Callable[[], set[str]], seconds: float = 90) -> None:
    deadline = time.monotonic() + seconds
    while (found := find()) and time.monotonic() < deadline:
        time.sleep(0.5)
    assert found == set()


def story(workers: list[Server], receiver: Receiver, send: Callable[[bytes], None]) -> tuple[Person, Person, list[Any]]:
    """Returns the one who is to be erased, the other, and all that the server says of the other."""
    server, receiver.status = workers[0], 400  # so that notifications stay in the outbox
    people = erased, other = Person(ERASED, "shop-agent"), Person(OTHER, "help-agent")
    for person in people:
        person.act(server, send)
    for person in people:
        person.follow_up(server)
    until(lambda: server.get("/api/incidents").body.count(b"monthly user warning") == 2)
    before = steady(server, other)
    assert len(before) > 20
    expected = {"/", "/silences", "/review", "/audit", "/budgets", "/incidents", "/api/commands", "/api/runs"}
    assert places(workers, people, CANARY) >= expected
    return erased, other, before


def check_later_spans(server: Server, erased: Person, other: Person, send: Callable[[bytes], None]) -> None:
    """Every span comes again, and the runs that were still going go on. Their spares still hold."""
    for trace in (*erased.traces, other.going):
        send(trace.protobuf())
    until(lambda: any(kill["withheld"] for kill in server.get(f"/api/runs/{other.going.trace_id}").json()["kills"]))
    until(lambda: server.get(f"/api/{AUDIT}").body.count(b'"withheld kill"') == 4)  # two for each person
    assert server.signal(erased.going.trace_id) is None


def test_on_the_embedded_server(serve, receiver):
    server = serve("--webhook", receiver.url, config=CONFIG)
    erased, other, before = story([server], receiver, server.send)
    for user in ("5", "the", "search", "help-agent", "张", "loop", ERASED):
        erase(server, user)
    assert about(server, other) == before
    server.kill()
    server.start()
    until_nowhere(lambda: places([server], [erased, other], CANARY))
    assert about(server, other) == before
    check_later_spans(server, erased, other, server.send)
    until_nowhere(lambda: places([server], [erased, other], CANARY))


def start(serve, kafka: str, prefix: str, receiver: Receiver, retention: int, tombstones: int) -> Server:
    config = CONFIG + KAFKA.format(prefix=prefix, retention_ms=retention * 1000, tombstones_ms=tombstones * 1000)
    return serve("--kafka", kafka, "--webhook", receiver.url, config=config)


def topics_of(prefix: str, compacted_only: bool = False) -> list[str]:
    topics = Topics(KafkaSettings(prefix=prefix, input_topic=f"{prefix}.in")).all
    return [each.name for each in topics if not compacted_only or each.is_compacted]


def test_on_kafka_the_value_leaves_the_compacted_topics_of_an_idle_cluster(serve, kafka, prefix, receiver):
    worker = start(serve, kafka, prefix, receiver, retention=3600, tombstones=1)
    erased, other, before = story([worker], receiver, worker.send)
    compacted = topics_of(prefix, compacted_only=True)
    assert len(topics_with(kafka, compacted, CANARY)) >= 4
    erase(worker, ERASED)
    until_nowhere(lambda: topics_with(kafka, compacted, CANARY))
    until_nowhere(lambda: places([worker], [erased, other], CANARY))
    assert about(worker, other) == before


@pytest.mark.slow
def test_on_kafka_it_holds_through_takeovers_and_after_the_order_has_aged_out(serve, kafka, prefix, receiver):
    def send(request: bytes) -> None:
        produce(kafka, f"{prefix}.in", [request])

    def serving(worker: Server) -> None:
        until(lambda: worker.get("/api/runs").status == 200, 120, "a control process")

    workers = first, second, third = [start(serve, kafka, prefix, receiver, 45, 20) for _ in range(3)]
    serving(first)
    erased, other, before = story(workers, receiver, send)
    people, topics = [erased, other], topics_of(prefix)
    assert len(topics_with(kafka, topics, CANARY)) >= 10

    first.stop()  # it keeps its folder, and stays away until the order has aged out
    serving(second)
    erase(second, ERASED)
    second.kill()  # perhaps before any of its stages has saved
    second.start()
    serving(second)
    assert about(second, other) == before
    until_nowhere(lambda: topics_with(kafka, topics, CANARY), 240)
    assert not consume(kafka, f"{prefix}.commands")

    first.start()
    until_nowhere(lambda: places([second, first, third], people, CANARY))
    for worker in second, third:
        worker.stop()
    serving(first)
    assert places(workers, people, CANARY) == set()
    assert about(first, other) == before

    check_later_spans(first, erased, other, send)
    until_nowhere(lambda: topics_with(kafka, topics, CANARY), 240)
    until_nowhere(lambda: places(workers, people, CANARY))
    assert OTHER.encode() in first.get("/api/commands").body


@pytest.mark.slow
def test_history_carries_out_an_order_that_aged_out_before_it_was_read(serve, kafka, prefix):
    worker = serve("--kafka", kafka)
    worker.send(healthy(dimensions={"user": ERASED}).protobuf())
    until(lambda: CANARY.encode() in worker.get("/api/runs").body)
    worker.stop()
    order = Erasure(id="e", dimension="user", digest=digest("user", ERASED), author="dpo", time=time.time())
    kept = outgoing.threshold(Topics(KafkaSettings(prefix=prefix)), (STANDING, "", order.id), [order])

    async def write() -> None:
        async with AIOKafkaProducer(bootstrap_servers=kafka) as producer:
            await producer.send_and_wait(kept.topic, kept.value, kept.key)

    asyncio.run(write())
    worker.start()
    until(lambda: b'"erasure"' in worker.get("/api/audit").body, 30)
    assert worker.get("/api/runs").json()["runs"] == []
