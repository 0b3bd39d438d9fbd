"""Steps of a server's system clock kill nothing, delete nothing and hold no alert."""

import asyncio
import time
from contextlib import closing
from email.utils import parsedate_to_datetime
from functools import partial

import pytest

from spanwatch.history import History
from spanwatch.history.store import runs
from spanwatch.settings import Settings
from spanwatch.streams.archive import Archive, Batch
from spanwatch.testing import Trace
from tests.history.making import DAY, NOW, run
from tests.support.faketime import SystemClock
from tests.support.samples import healthy, looping
from tests.support.waiting import until

CONFIG = "[runs]\ngrace_seconds = 0.1\n[detectors.budget]\nrun = { seconds = 300 }\n"
SECONDS = {"+20m": 1200, "+40d": 40 * 86400, "-20m": -1200, "-40d": -40 * 86400}
# Minutes become moments, so that the test sees a pruning, or a clock that is followed.
HASTY = """
import spanwatch.common.clock, spanwatch.web.server, spanwatch.streams.archive
spanwatch.streams.archive.PRUNE_SECONDS = spanwatch.web.server.CLOCK_SECONDS = 0.2
spanwatch.common.clock.LASTING_SECONDS = {lasting}
"""


@pytest.fixture
def system(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HASTY.format(lasting=300))
    return SystemClock(tmp_path)


class Day:
    """Ordinary work for a server, and what must be true of it whatever the clock does."""

    def __init__(self, server, receiver):
        self.server, self.receiver = server, receiver
        self.going, self.traces = [], []
        order = {"verb": "spare", "agent": "vip", "author": "ops", "reason": "it is meant to repeat"}
        assert server.post("/api/commands", order).status < 300

    def work(self):
        server, agent = self.server, f"looper-{len(self.traces)}"
        slow, spared, loop, done = (
            Trace("slow").turn("read", {"page": 1}, "one"),
            looping("vip"),
            looping(agent),
            healthy(),
        )
        for trace in (slow, spared, loop, done):
            server.send(trace.protobuf())
            self.traces.append(trace.trace_id)
        self.going += [slow.trace_id, spared.trace_id]
        assert server.signal(loop.trace_id, 30, "kill")
        self.receiver.wait(agent=agent)
        until(lambda: self.statuses().get(done.trace_id) == "finished", what="the healthy run to close")
        # On Kafka each partition's runs reach history in their own time.
        until(lambda: set(self.statuses()) == set(self.traces), what="every run to be listed")
        statuses = self.statuses()
        assert {statuses[trace_id] for trace_id in self.going} == {"open"}
        assert not any(server.signal(trace_id, 0, "kill") for trace_id in self.going)

    def statuses(self):
        answer = self.server.get("/api/runs?limit=200")
        return {run["trace_id"]: run["status"] for run in answer.json()["runs"]} if answer.status == 200 else {}


@pytest.mark.parametrize("on_kafka", [False, True], ids=["embedded", "kafka"])
def test_steps_forward_and_back_and_a_restart_during_one(on_kafka, system, serve, receiver, request, hurry):
    if on_kafka:
        hurry("kafka.worker", TICK_SECONDS=0.25)
        hurry("kafka.reader", SAVE_SECONDS=0.1)
    kafka = ["--kafka", request.getfixturevalue("kafka")] if on_kafka else []
    server = serve("--webhook", receiver.url, *kafka, config=CONFIG, env=system.env)
    day = Day(server, receiver)
    day.work()
    for offset, seconds in SECONDS.items():
        system.step(offset)
        shown = parsedate_to_datetime(server.get("/healthz").headers["Date"]).timestamp()
        assert shown == pytest.approx(time.time() + seconds, abs=300), "the step has not reached the server"
        day.work()
    system.step("+40d")
    server.stop()
    server.start()
    day.work()
    system.step("+0")
    day.work()
    for delivery in receiver.requests:  # or a receiver would take the signature for a replay
        assert int(delivery.headers["webhook-timestamp"]) == pytest.approx(time.time(), abs=300)


@pytest.mark.parametrize("wrong", ["+40d", "-40d"])
def test_a_server_that_starts_on_a_wrong_clock_follows_its_correction(wrong, system, serve, receiver, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HASTY.format(lasting=0.5))
    system.step(wrong)
    server = serve("--webhook", receiver.url, config=CONFIG, env=system.env)
    slow, early = Trace("slow").turn("read", {"page": 1}, "one"), looping("early")
    server.send(slow.protobuf() + early.protobuf())
    receiver.wait(agent="early")
    until(lambda: server.get(f"/api/runs/{early.trace_id}").status == 200, what="the early run to be stored")

    system.step("+0")
    until(lambda: "is followed from now on" in server.log.read_text(), what="the clock to be followed")
    server.send((late := looping("late")).protobuf())
    assert server.signal(late.trace_id, 30, "kill")["expires"] == pytest.approx(time.time() + 3600, abs=300)
    receiver.wait(agent="late")
    until(lambda: server.get(f"/api/runs/{late.trace_id}").status == 200, what="the late run to be stored")
    assert not server.signal(slow.trace_id, 0, "kill")
    assert server.get(f"/api/runs/{early.trace_id}").status == 200


def test_a_leap_before_the_first_pruning_deletes_nothing(tmp_path, monkeypatch):
    now = [NOW]
    history = partial(History, clock=lambda: now[0])

    async def runs_left() -> int:
        with closing(Archive(Settings(server={"data_dir": tmp_path}), history)) as archive:
            await archive.write(Batch(summaries=[run(1)]))
            now[0] += 400 * DAY
            monkeypatch.setattr("spanwatch.streams.archive.PRUNE_SECONDS", 0)
            await archive.write(Batch())
            with archive.read() as db:
                return len(runs.load(db, "1"))

    assert asyncio.run(runs_left()) == 1
