"""Every host gives the same answers: replay, a simulation, the embedded server and a Kafka worker."""

import time
from collections.abc import Iterator
from typing import Any

import pytest

from spanwatch.detectors import Detector, Finding, FleetDetector, state
from spanwatch.testing import Trace
from tests.hosts.drivers import Driver, Replayed, Served, Simulated
from tests.support.samples import accepted
from tests.support.server import Server

CONFIG = """
load = ["tests.hosts.test_contract:Probe"]
[runs]
grace_seconds = 0.5
idle_seconds = 3
[alerts]
unheard_seconds = 3600
[detectors.probe]
max_action = "kill"
"""
HASTY = """
from spanwatch.streams.kafka import client, reader, worker

worker.TICK_SECONDS = reader.SAVE_SECONDS = 0.25
client.GROUP_OPTIONS["session_timeout_ms"] = 4000  # how long a crashed worker holds up its successor
"""


class Memory(FleetDetector):
    """Publishes how many of an agent's runs have closed, and which tools people have excused."""

    closed: int = state(0)

    def on_close(self, fleet, run):
        self.closed += 1
        fleet.publish(self.closed)

    def on_verdict(self, fleet, verdict):
        fleet.publish({"right": verdict.right, "action": verdict.action, **verdict.evidence})


class Probe(Detector):
    """Does what the names of a run's tools tell it to."""

    companions = (Memory,)
    hung: bool = state(False)

    def on_step(self, run, step):
        self.hung |= step.name == "hang"
        if step.name == "forbidden":
            return Finding("Not allowed.", "kill", tool=step.name, evidence={"calls": run.totals.tool_calls})
        if step.name == "whose":
            return Finding(run.dimensions.get("tenant", "nobody's"))
        if step.name.startswith("ask about "):
            return Finding(repr(run.published(Memory, step.name.removeprefix("ask about ").strip("."))))
        return None

    def timer(self, run):
        return 1.0

    def on_timer(self, run):
        return Finding("It hangs.") if self.hung else None


LIVE = ["simulation", "embedded", "kafka"]
live = pytest.mark.parametrize("host", LIVE, indirect=True)
every = pytest.mark.parametrize("host", [*LIVE, "replay"], indirect=True)


@pytest.fixture(scope="module")
def host(request, tmp_path_factory) -> Iterator[Driver]:
    if request.param in ("replay", "simulation"):
        yield Replayed(CONFIG) if request.param == "replay" else Simulated(CONFIG)
        return
    config, flags = CONFIG, []
    if request.param == "kafka":
        config += "[kafka]\nprefix = 'contract'\ninput_topic = 'contract.in'\npartitions = 2\n"
        flags = ["--kafka", request.getfixturevalue("kafka")]
    (folder := tmp_path_factory.mktemp("contract")).joinpath("sitecustomize.py").write_text(HASTY)
    server = Server(folder, *flags, config=config, env={"PYTHONPATH": str(folder)})
    try:
        yield Served(server.start())
        assert "Traceback" not in server.log.read_text()
    finally:
        server.kill()


def start(agent: str = "contract", **options: Any) -> Trace:
    return Trace(agent, start=time.time() - 30, **options)


def answer(host: Driver, agent: str, subject: str) -> str:
    """What a new run of the agent sees published."""
    trace = start(agent).tool(f"ask about {subject or '.'}")
    host.send(trace)
    return host.run_when(trace, lambda run: run.findings).findings[0].summary


@every
def test_a_run_closes_after_its_root_with_each_call_counted_once(host):
    trace = start().turn("search", {"q": 1}, "found").turn("fetch", {"id": 2}, failed=True).answer().end()
    for spans in (slice(3, 5), slice(None), slice(2)):
        host.send(trace, spans)
    run = host.run_when(trace, lambda run: run.status == "finished")
    assert (run.llm_calls, run.tool_calls, run.input_tokens, run.findings, run.killed) == (3, 2, 3000, [], False)


@every
def test_a_timer_fires_a_silent_run_goes_idle_and_a_late_span_opens_it_again(host):
    trace = start().turn("hang")
    host.send(trace)
    run = host.run_when(trace, lambda run: run.status == "idle" and run.findings)
    assert [finding.summary for finding in run.findings] == ["It hangs."]
    host.send(trace.answer().end(), slice(2, None))
    assert host.run_when(trace, lambda run: run.status == "finished").llm_calls == 2


@every
def test_a_finding_has_the_same_id_and_evidence_everywhere(host):
    trace = start(seed=1).tool("work").tool("forbidden").tool("forbidden")
    host.send(trace)
    [finding] = host.run_when(trace, lambda run: run.findings).findings
    # As 0.1.0 made it, so that an upgrade repeats no alert.
    assert (finding.id, finding.action, finding.evidence) == ("5fdebbebcecd2cca6bc399376280aed1", "kill", {"calls": 2})
    assert finding.span_id == trace.spans[1].span_id


@every
def test_a_fleet_hears_of_each_run_once_and_later_runs_see_what_it_publishes(host):
    first, second = start("fleet").answer().end(), start("fleet").answer().end()
    for trace in (first, second, first):
        host.send(trace)
        host.run_when(trace, lambda run: run.status == "finished")
    host.settle()
    assert answer(host, "fleet", "") == "2"


@live
def test_a_kill_is_withdrawn_by_a_spare_and_sent_again_after_it(host):
    trace = start(dimensions={"session": "spared"}).tool("forbidden")
    host.send(trace)
    first = host.run_when(trace, lambda run: run.killed and run.kills == ["sent"])
    assert host.served(trace) == first.findings[0].id
    host.order("spare", session="spared")
    host.run_when(trace, lambda run: not run.killed and run.kills == ["withdrawn"])
    assert host.served(trace) is None
    host.order("resume", session="spared")
    host.send(trace.tool("forbidden"), slice(1, None))
    host.run_when(trace, lambda run: run.killed and sorted(run.kills) == ["sent", "withdrawn"])
    assert host.served(trace) not in (None, first.findings[0].id)


@live
def test_a_pause_withholds_a_kill_and_an_operator_can_still_give_one(host):
    trace = start("paused").tool("forbidden")
    host.order("pause", agent="paused")
    host.send(trace)
    assert not host.run_when(trace, lambda run: run.kills == ["withheld"]).killed
    assert host.served(trace) is None
    host.order("kill", trace_id=trace.trace_id)
    host.run_when(trace, lambda run: run.killed and sorted(run.kills) == ["sent", "withheld"])


@live
def test_a_kill_of_a_finished_run_expires(host):
    trace = start().answer().end()
    host.send(trace)
    host.run_when(trace, lambda run: run.status == "finished")
    host.order("kill", trace_id=trace.trace_id)
    assert not host.run_when(trace, lambda run: run.kills == ["expired"]).killed


@live
def test_a_receipt_shows_that_a_run_with_an_ordinary_root_was_stopped(host):
    trace = start().tool("forbidden")
    host.send(trace)
    host.run_when(trace, lambda run: run.killed and run.kills)
    host.confirm(trace, host.served(trace))
    host.send(trace.end(), slice(1, None))
    host.run_when(trace, lambda run: (run.status, run.killed, run.kills) == ("finished", True, ["stopped"]))


@live
def test_work_that_starts_after_its_request_has_closed_has_the_tenant_even_after_a_crash(host):
    trace = accepted({"tenant.id": "acme"}, start=time.time() - 30)
    host.send(trace)
    host.settle()
    host.crash()
    host.send(trace.wait(10).tool("whose"), slice(1, None))
    assert host.run_when(trace, lambda run: run.findings).findings[0].summary == "acme"


@live
def test_a_verdict_reaches_its_detector_and_both_it_and_a_spare_survive_a_crash(host):
    trace = start("judged").tool("forbidden")
    host.send(trace)
    [finding] = host.run_when(trace, lambda run: run.findings).findings
    for right in (True, False):
        host.review(finding, right)
    host.order("spare", trace_id=trace.trace_id)
    host.order("resume", trace_id=trace.trace_id)
    host.crash()
    host.settle()
    assert answer(host, "judged", "forbidden") == repr({"right": False, "action": "kill", "calls": 1})
    assert answer(host, "another", "forbidden") == "None"
    assert host.served(trace) is None
