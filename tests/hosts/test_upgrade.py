"""Today's servers take over from a release in the middle of its work, and go on as if nothing had happened."""

import asyncio
import json
import subprocess
import tarfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
import pytest
from aiokafka import AIOKafkaProducer

from spanwatch.testing import Trace, detect
from tests.hosts import release
from tests.hosts.release import FIXTURES, SEEN_SPANS, Runs, failing, spending
from tests.support.receiver import Receiver
from tests.support.samples import looping
from tests.support.server import Server
from tests.support.waiting import until
from tests.support.workload import census, stored_runs

RELEASES = {"0.1.0": "233d769", "0.2.0": "2ea9946"}  # and their commits

# Orders, signals and open runs expire, so a server on a fixture must believe that it was made a moment ago.
SET_CLOCK = """
import time

real_time = time.time
time.time = lambda: real_time() - {behind}

from spanwatch.common.clock import steady

steady.__init__()  # a fork has read the time already
hear_broker = steady.hear_broker
steady.hear_broker = lambda stamp, asked: hear_broker(stamp - {behind}, asked)
"""
HASTY = """
from spanwatch.streams.kafka import reader, worker

worker.TICK_SECONDS = reader.SAVE_SECONDS = 0.25
"""


class Upgraded:
    def __init__(self, server: Server, receiver: Receiver, said: dict[str, Any]) -> None:
        self.server, self.receiver, self.said = server, receiver, said
        self.runs = Runs(said["start"])

    def findings(self, trace: Trace) -> list[Any]:
        answer = self.server.get(f"/api/runs/{trace.trace_id}")
        return answer.json()["findings"] if answer.status == 200 else []

    def finding(self, trace: Trace, **fields: str) -> Any:
        def found() -> list[Any]:
            return [each for each in self.findings(trace) if fields.items() <= each.items()]

        return until(found, 20, f"a finding with {fields} for {trace.agent}")[0]

    def send(self, trace: Trace, spans: slice = slice(None)) -> Trace:
        self.server.send(trace.protobuf(spans))
        return trace

    def withheld(self, agent: str) -> str:
        return self.finding(self.send(looping(agent, 12)), detector="loop", action="kill")["withheld"]


def history_and_notices_are_whole(new: Upgraded) -> None:
    finished = {trace.trace_id for trace in new.runs.finished}
    until(lambda: finished <= {run["trace_id"] for run in stored_runs(new.server)}, 20)
    assert new.finding(new.runs.killed, action="kill")["id"] == new.said["signal"]["id"]
    assert [letter["source"] for letter in new.server.get("/api/dead-letters").json()] == ["http"]
    for by in ("tool", "cause"):
        table = new.server.get(f"/api/costs?by={by}&since=all").json()
        assert ("(cause unknown)" in [row["name"] for row in table["rows"]]) == (new.said["version"] == "0.1.0")
        for column in ("cost_usd", "input_tokens", "output_tokens"):
            assert sum(row[column] or 0 for row in table["rows"]) == pytest.approx(table["total"][column])
    assert "noisy" in new.server.get("/api/silences").body.decode()


def a_custom_fleet_detector_has_counted_everything_once(new: Upgraded) -> None:
    runs = new.runs
    spans = [span for trace in (*runs.whole(), runs.undelivered) for span in trace.spans]
    spans += [span for trace in runs.begun() for span in trace.spans[:SEEN_SPANS]]
    tools = sum(span.name.startswith("execute_tool") for span in spans)
    question = new.send(census())
    assert new.finding(question, detector="census")["summary"] == f"{tools} tools, {len(runs.finished)} runs"


def orders_stand(new: Upgraded) -> None:
    assert {order["id"] for order in new.server.get("/api/commands").json()} == {o["id"] for o in new.said["orders"]}
    assert [new.withheld(agent) for agent in ("vip", "paused", "resumed")] == ["spared", "paused", ""]
    doomed = new.send(Trace("any", dimensions={"session": "doomed"}, start=new.runs.start).model())
    assert new.server.signal(doomed.trace_id, 20, "kill")["detector"] == "operator"


def a_kill_in_flight_arrives_and_a_withdrawn_one_does_not(new: Upgraded) -> None:
    signal = new.said["signal"]
    assert signal.items() <= new.server.signal(signal["trace_id"], 0, "kill").items()
    assert new.server.signal(new.runs.spared.trace_id) is None
    assert new.server.post("/v1/receipts", {"signal_id": signal["id"], "trace_id": signal["trace_id"]}).status == 204
    page = f"/api/runs/{signal['trace_id']}"
    until(lambda: [kill["status"] for kill in new.server.get(page).json()["kills"]] == ["stopped"], 20)


def a_loop_is_killed_as_soon_as_without_the_upgrade(new: Upgraded) -> None:
    # The release killed each of these. Today some are spared, such as the one whose result says "please wait".
    kills = [(trace, found) for trace in new.runs.loops for found in detect(None, trace) if found.action == "kill"]
    assert {"json", "errors"} <= {trace.agent for trace, _ in kills}
    for trace, kill in kills:
        needed = [span.span_id for span in trace.spans].index(kill.span_id) + 1
        assert needed > SEEN_SPANS
        new.send(trace, slice(SEEN_SPANS, needed))
        assert new.server.signal(trace.trace_id, 20, "kill"), f"the loop of {trace.agent} goes on"


def open_runs_keep_their_detectors_state(new: Upgraded) -> None:
    for detector, trace in new.runs.open.items():
        new.send(trace, slice(SEEN_SPANS - 2, None))  # two come again, as when an exporter missed its answer
        new.finding(trace, detector=detector, action="kill" if detector == "budget" else "notify")
    assert new.server.get(f"/api/runs/{new.runs.open['budget'].trace_id}").json()["run"]["llm_calls"] == 6


def incidents_go_on_and_no_message_is_lost_or_repeated(new: Upgraded) -> None:
    new.withheld("shop")
    messages = new.receiver.wait(agent="shop", detector="loop", count=1)
    assert {message["incident_id"] for message in messages} == {new.said["incident"]}
    until(lambda: new.receiver.bodies(agent="shop")[-1]["count"] > 1, 20)
    until(lambda: new.said["undelivered"] in [each.headers["webhook-id"] for each in new.receiver.requests])
    assert not {each.headers["webhook-id"] for each in new.receiver.requests} & set(new.said["delivered"])


def budgets_keep_their_counters(new: Upgraded) -> None:
    for name in ("dear", "acme"):  # they show before they are next charged
        until(
            lambda name=name: new.server.get(f"/api/budgets?name={name}").json()["budgets"][0]["balances"][0]["share"]
        )
    new.send(new.runs.charged.model(input_tokens=1000))  # what it had spent is not charged again
    for dimensions in ({"session": "dear"}, {"tenant": "acme"}):
        trace = new.send(spending(50_000, dimensions=dimensions))
        assert new.server.signal(trace.trace_id, 20, "kill")["detector"] == "budget"
    assert new.server.signal(new.runs.charged.trace_id, 0, "kill") is None


def baselines_stay_warm(new: Upgraded) -> None:
    new.finding(new.send(Trace("steady").answer(input_tokens=50_000).end()), detector="cost_spike", action="notify")
    for _ in range(8):  # too few for an alert, without the eight before
        new.send(failing())
    new.receiver.wait(seconds=20, agent="payer", detector="tool_failure_rate")


def the_fuse_stays_blown_and_keeps_its_count(new: Upgraded) -> None:
    assert new.withheld("broken") == "fuse"
    for _ in range(6):  # too few to blow it, without the fifteen before
        new.send(looping("breaking", 12))
    until(lambda: new.withheld("breaking") == "fuse", 3)


def nothing_was_reset_or_set_aside(new: Upgraded) -> None:
    assert len(new.server.get("/api/dead-letters").json()) == 1
    assert new.server.stop() == 0
    assert [line for line in new.server.log.read_text().splitlines() if "RESET" in line or "Traceback" in line] == []


CHECKS = [
    history_and_notices_are_whole,
    a_custom_fleet_detector_has_counted_everything_once,
    orders_stand,
    a_kill_in_flight_arrives_and_a_withdrawn_one_does_not,
    a_loop_is_killed_as_soon_as_without_the_upgrade,
    open_runs_keep_their_detectors_state,
    incidents_go_on_and_no_message_is_lost_or_repeated,
    budgets_keep_their_counters,
    baselines_stay_warm,
    the_fuse_stays_blown_and_keeps_its_count,
    nothing_was_reset_or_set_aside,
]


def check_all(server: Server, receiver: Receiver, said: dict[str, Any], subtests: pytest.Subtests) -> None:
    try:
        new = Upgraded(server.start(), receiver, said)
        for check in CHECKS:
            with subtests.test(check.__name__):
                check(new)
    finally:
        server.kill()
        print(server.log.read_text())


def load_topics(kafka: str, prefix: str, server: Server) -> None:
    """Each record gets the offset that it had."""
    assert server.cli("topics", "--create", "--kafka", kafka, "--config", server.config).returncode == 0
    topics = msgspec.msgpack.decode((server.directory / "topics.msgpack").read_bytes())

    async def write() -> None:
        async with AIOKafkaProducer(bootstrap_servers=kafka, enable_idempotence=True) as producer:
            for name, records in topics.items():
                await asyncio.gather(*[await producer.send(name.replace("old", prefix, 1), *each) for each in records])

    asyncio.run(write())


@pytest.mark.parametrize("host", ["embedded", "kafka"])
@pytest.mark.parametrize("version", RELEASES)
def test_from_what_a_release_left_behind(version, host, tmp_path, prefix, receiver, request, subtests):
    with tarfile.open(FIXTURES / f"{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder, kafka = tmp_path / host, request.getfixturevalue("kafka") if host == "kafka" else ""
    server, said = release.serve(folder, receiver, kafka, prefix), json.loads((folder / "said.json").read_text())
    if kafka:
        load_topics(kafka, prefix, server)
    (folder / "sitecustomize.py").write_text(SET_CLOCK.format(behind=time.time() - said["end"] - 10) + HASTY)
    check_all(server, receiver, said | {"version": version}, subtests)


def source_of(version: str, folder: Path) -> Path:
    command = ["git", "archive", "--output", folder / "source.tar", RELEASES[version], "spanwatch"]
    if subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode:
        pytest.skip("this copy lacks the project's history")
    with tarfile.open(folder / "source.tar") as archive:
        archive.extractall(folder / "source", filter="data")
    return folder / "source"


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["stop", "kill"])
@pytest.mark.parametrize("host", ["embedded", "kafka"])
@pytest.mark.parametrize("version", RELEASES)
def test_from_the_running_release(version, host, ending, tmp_path, prefix, receiver, request, subtests):
    source = source_of(version, tmp_path)
    kafka = request.getfixturevalue("kafka") if host == "kafka" else ""
    with closing(Receiver()) as first_receiver:
        old = release.serve(tmp_path / host, first_receiver, kafka, prefix, source)
        try:
            said = release.begin(old.start(), first_receiver)
            getattr(old, ending)()
        finally:
            old.kill()
    check_all(release.serve(tmp_path / host, receiver, kafka, prefix), receiver, said | {"version": version}, subtests)
