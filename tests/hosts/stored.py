"""Makes the fixture of this release's stored formats: python -m tests.hosts.stored"""

import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path

import msgspec

from spanwatch.common.formats import VERSION
from spanwatch.engine.context import Context
from spanwatch.settings.sections import KafkaSettings, Settings
from spanwatch.streams.embedded.journal import Journal, JournalEntry
from spanwatch.streams.kafka.topics import Topics
from spanwatch.testing import Trace
from tests.support import workload
from tests.support.broker import Broker
from tests.support.receiver import Receiver
from tests.support.samples import DATA, consume, healthy, looping
from tests.support.server import Server
from tests.support.waiting import until

FIXTURES = DATA / "formats"
CONFIG = "[runs]\ngrace_seconds = 0.1\n[kafka]\npartitions = 1"
START = 1.79e9

KILLED = looping(seed=1, start=START, dimensions={"tenant": "acme"})
HALFWAY = looping(result="Refunds within 30 days.", seed=2, start=START)  # its first 6 spans
REFUNDS = Trace(seed=3, start=START).turn("refund", {"id": 1}, "ok 1").turn("refund", {"id": 2}, "ok 2")
FINISHED = healthy(seed=4, start=START)
JOURNALED = healthy(seed=5, start=START)


def fill(folder: Path, *flags: str) -> None:
    with closing(Receiver()) as receiver:
        receiver.status = 500
        server = Server(folder, "--webhook", receiver.url, *workload.FLAGS, *flags, config=CONFIG)
        (folder / "crowd.py").write_text(workload.DETECTORS)
        server.start().send(KILLED.protobuf() + HALFWAY.protobuf(slice(6)) + REFUNDS.protobuf() + FINISHED.protobuf())
        who = {"author": "ops", "reason": "a fixture"}
        server.post("/api/commands", who | {"verb": "spare", "agent": "vip"})
        server.post("/api/silences", who | {"seconds": 3600, "match": {"agent": "noisy"}})
        server.request("POST", "/v1/traces", b"junk", {"Content-Type": "application/json"})
        until(lambda: receiver.requests and workload.stored_runs(server))
        time.sleep(2)
        assert server.stop() == 0


def make(path: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(path, "x:xz") as archive:
        folder = Path(scratch)
        fill(folder / "embedded")
        with closing(Journal(folder / "embedded/data")) as journal:
            journal.add(JournalEntry(Context(Settings()).intake.protobuf(JOURNALED.protobuf(), time.time()).steps))
            journal.flush()
        with Broker(folder / "broker") as broker:
            fill(folder / "kafka", "--kafka", broker.address)
            names = [topic.name for topic in Topics(KafkaSettings()).all]
            topics = {name: [(each.key, each.value) for each in consume(broker.address, name)] for name in names}
        (folder / "topics.msgpack").write_bytes(msgspec.msgpack.encode(topics))
        for file in (*(folder / "embedded/data").glob("*.db"), folder / "topics.msgpack"):
            archive.add(file, file.name)


if __name__ == "__main__":
    FIXTURES.mkdir(exist_ok=True)
    make(FIXTURES / f"{VERSION}.tar.xz")
