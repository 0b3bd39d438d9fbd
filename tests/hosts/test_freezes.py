"""A server that was frozen, as in a paused virtual machine, holds that time against nobody."""

import signal
import time

import pytest

from spanwatch.testing import Trace
from tests.alerts.bench import Bench
from tests.support.waiting import until
from tests.support.workload import stored_runs


@pytest.mark.parametrize("on_kafka", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["embedded", "kafka"])
def test_a_run_that_ended_meanwhile_is_within_its_time_budget(on_kafka, serve, request):
    kafka = ["--kafka", request.getfixturevalue("kafka")] if on_kafka else []
    server = serve(*kafka, config="[runs]\ngrace_seconds = 0.1\n[detectors.budget]\nrun = { seconds = 4 }")
    trace = Trace(start=time.time()).model(seconds=0.1).end()
    server.send(trace.protobuf(slice(1)))
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(4.5)
    server.process.send_signal(signal.SIGCONT)
    time.sleep(3 if on_kafka else 1)  # for the timer, which would have fired
    server.wait_ready().send(trace.protobuf(slice(1, None)))
    until(lambda: stored_runs(server))
    assert server.get(f"/api/runs/{trace.trace_id}").json()["findings"] == []


def test_no_kill_is_called_unheard_and_no_agent_silent_until_they_could_answer():
    bench = Bench(expected_agents={"shop": 600})
    bench.kill()
    bench.alerts.drain()
    bench.now += 3600
    bench.alerts.excuse(bench.now)

    def said_after(seconds: float) -> set[str]:
        bench.alerts.advance(bench.now + seconds)
        return {getattr(record, "detector", record.status) for record in bench.alerts.drain()}

    assert not said_after(5) & {"unheard", "silent_agent"}
    assert said_after(601) >= {"unheard", "silent_agent"}
