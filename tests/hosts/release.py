"""Leaves a release's server in the middle of its work, for a later version to take over.

To make a release's fixture: python -m tests.hosts.release VERSION FOLDER_OF_ITS_SOURCE
"""

import json
import sys
import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from spanwatch.settings.sections import KafkaSettings
from spanwatch.streams.kafka.topics import Topics
from spanwatch.testing import Trace
from tests.support import workload
from tests.support.broker import Broker
from tests.support.receiver import Receiver
from tests.support.samples import DATA, consume, healthy, looping
from tests.support.server import Server
from tests.support.waiting import until

FIXTURES = DATA / "upgrades"
PARTITIONS = 2
CONFIG = """
[runs]
grace_seconds = 0.1
[alerts]
unheard_seconds = 3000
update_seconds = 1
[detectors.cost_spike]
warm_up = 20
[detectors.budget]
agents = { limited = { steps = 10 } }
session = { tokens = 100_000 }
periods = [{ period = "month", per = "tenant", tokens = 100_000 }]
"""
WHO = {"author": "ops", "reason": "before the upgrade"}
SEEN_SPANS = 6  # of each run in `Runs.open`, before the upgrade


def stuck(agent: str, tool: str, arguments: object, result: object, failed: bool = False, **options: Any) -> Trace:
    trace = Trace(agent, **options)
    for _ in range(160):
        trace.turn(tool, arguments, result, failed=failed)
    return trace


def spending(tokens: int, **options: Any) -> Trace:
    return Trace("spender", **options).model(input_tokens=tokens)


def failing(**options: Any) -> Trace:
    return Trace("payer", **options).turn("pay", {}, "refused", failed=True).answer().end()


class Runs:
    """The same `start` gives the same spans on both sides of the upgrade."""

    def __init__(self, start: float) -> None:
        def named(seed: str) -> dict[str, Any]:
            return {"seed": seed, "start": start}

        def lookups(agent: str, results: list[str], tool: str = "search") -> Trace:
            trace = Trace(agent, **named(agent))
            for number, result in enumerate(results):
                trace.turn(tool, {"id": number}, result)
            return trace

        self.start = start
        self.killed, self.spared = looping("shop", **named("killed")), looping("forgiven", **named("spared"))
        self.undelivered = looping("unlucky", **named("undelivered"))
        self.blown = [looping("broken", **named(f"blown {n}")) for n in range(25)]
        self.half_blown = [looping("breaking", **named(f"half {n}")) for n in range(15)]
        self.charged = spending(60_000, dimensions={"session": "open"}, **named("charged"))
        self.finished = [
            *(healthy("steady", **named(f"steady {n}")) for n in range(30)),
            *(failing(**named(f"failing {n}")) for n in range(8)),
            spending(60_000, dimensions={"session": "dear"}, **named("session")).end(),
            spending(60_000, dimensions={"tenant": "acme"}, **named("tenant")).end(),
        ]
        self.loops = [
            stuck("shop", "search", {"q": "refund"}, "Refunds within 30 days.", **named("plain")),
            stuck("json", "get_order", {"id": 7}, {"order": 7, "items": ["tea", "cup"]}, **named("json")),
            stuck("errors", "run_sql", {"sql": "SELECT x"}, "Error: no such column: x", True, **named("errors")),
            stuck("chinese", "查询订单", {"订单": "甲7"}, "订单已发货。请耐心等待。", **named("chinese")),
        ]
        cut = lookups("cut", ["one", "two"]).model(finish="length").span("cleanup", {}).end()
        # Each makes its finding only from what came before the upgrade together with what comes after.
        self.open = {
            "refund_spree": lookups("refunds", ["ok 1", "ok 2"], "refund").turn("a", {}, "a").turn("refund", {}, "ok"),
            "budget": lookups("limited", [f"page {n}" for n in range(6)]),
            "empty_result": lookups("empty", ["[]"] * 3).answer(output_tokens=400).end(),
            "truncation": cut,
        }

    def whole(self) -> list[Trace]:
        return [self.killed, self.spared, *self.blown, *self.half_blown, self.charged, *self.finished]

    def begun(self) -> list[Trace]:
        return [*self.loops, *self.open.values()]


def serve(folder: Path, receiver: Receiver, kafka: str, prefix: str, source: Path | None = None) -> Server:
    """Today's server, or that in the folder `source`. It has yet to be started."""
    flags = ["--webhook", receiver.url, *workload.FLAGS, *(["--kafka", kafka] if kafka else [])]
    config = f"{CONFIG}[kafka]\nprefix = '{prefix}'\ninput_topic = '{prefix}.in'\npartitions = {PARTITIONS}"
    server = Server(folder, *flags, config=config, env={"PYTHONPATH": str(source or folder)})
    (folder / "crowd.py").write_text(workload.DETECTORS)
    return server


def begin(server: Server, receiver: Receiver) -> dict[str, Any]:
    """Gives the server its work. Returns what it said, for the next version to agree with."""
    runs = Runs(time.time())
    for order in (
        {"verb": "spare", "agent": "vip"},
        {"verb": "pause", "agent": "paused"},
        {"verb": "kill", "session": "doomed", "seconds": 3600},
        {"verb": "pause", "agent": "resumed"},
        {"verb": "resume", "agent": "resumed"},
    ):
        assert server.post("/api/commands", WHO | order).status == 201
    assert server.post("/api/silences", WHO | {"seconds": 3600, "match": {"agent": "noisy"}}).status == 201
    server.request("POST", "/v1/traces", b"junk", {"Content-Type": "application/json"})
    for trace in runs.whole():
        server.send(trace.protobuf())
    server.send(b"".join(trace.protobuf(slice(SEEN_SPANS)) for trace in runs.begun()))

    assert server.signal(runs.spared.trace_id, 60, "kill")
    assert server.post("/api/commands", WHO | {"verb": "spare", "trace_id": runs.spared.trace_id}).status == 201
    until(lambda: server.get("/api/costs?since=all").json()["total"]["runs"] == len(runs.finished))
    incident = receiver.wait(agent="shop", detector="loop")[0]["incident_id"]
    time.sleep(3)  # for the updates of the incidents
    receiver.status = 500
    server.send(runs.undelivered.protobuf())
    refused = until(lambda: [each for each in receiver.requests if each.json()["agent"] == "unlucky"])
    time.sleep(1)
    return {
        "start": runs.start,
        "end": time.time(),
        "orders": server.get("/api/commands").json(),
        "signal": server.signal(runs.killed.trace_id, 60, "kill"),
        "incident": incident,
        "delivered": [each.headers["webhook-id"] for each in receiver.requests if each.status == 200],
        "undelivered": refused[0].headers["webhook-id"],
    }


def make(version: str, source: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(FIXTURES / f"{version}.tar.xz", "x:xz") as archive:
        folder = Path(scratch)
        with Broker(folder / "broker") as broker:
            for host, kafka in (("embedded", ""), ("kafka", broker.address)):
                with closing(Receiver()) as receiver:
                    server = serve(folder / host, receiver, kafka, "old", source).start()
                    (folder / host / "said.json").write_text(json.dumps(begin(server, receiver)))
                    assert server.stop() == 0
            topics = {
                topic.name: [(each.value, each.key, each.partition) for each in consume(broker.address, topic.name)]
                for topic in Topics(KafkaSettings(prefix="old", input_topic="old.in")).all
            }
        (folder / "kafka/topics.msgpack").write_bytes(msgspec.msgpack.encode(topics))
        for pattern in ("*/said.json", "*/data/*.db", "kafka/topics.msgpack"):
            for file in folder.glob(pattern):
                archive.add(file, file.relative_to(folder))


if __name__ == "__main__":
    FIXTURES.mkdir(exist_ok=True)
    make(sys.argv[1], Path(sys.argv[2]).resolve())
