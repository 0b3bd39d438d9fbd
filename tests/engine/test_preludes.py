"""An agent's work that starts long after the plain spans of its trace, as behind an HTTP 202."""

import pytest

from spanwatch.control.records import Erasure, digest
from spanwatch.detectors.builtin.budget.detector import Budget
from spanwatch.testing import Simulation, Trace
from tests.support.samples import accepted

TENANT = {"tenant.id": "acme"}
DAILY = '[[detectors.budget.periods]]\nperiod = "day"\nper = "tenant"\ntokens = 5000'


def dimensions_of_later_work(simulation: Simulation, trace: Trace) -> dict[str, str]:
    simulation.play(trace.model())
    return simulation.engine.runs.open[trace.trace_id].dimensions


@pytest.mark.parametrize("queued", [2, 8, 3600])
@pytest.mark.parametrize("root", [True, False])
def test_late_work_counts_against_the_tenant_of_a_plain_span(queued, root):
    simulation, trace = Simulation(Budget, DAILY, live=True), accepted(TENANT) if root else Trace().span("put", TENANT)
    simulation.play(trace)
    simulation.wait(queued)
    simulation.restart()
    trace.wait(queued)
    for _ in range(20):
        trace.model()
    assert "kill" in [found.action for found in simulation.play(trace)]


def test_the_time_in_the_queue_does_not_count_against_the_run():
    simulation, trace = Simulation(Budget, run={"seconds": 60}), accepted(TENANT)
    simulation.play(trace)
    assert not simulation.play(trace.wait(3600).model().model())
    assert simulation.engine.runs.open[trace.trace_id].name == "POST"


def test_calls_that_are_exported_long_after_their_root_make_a_finished_run():
    simulation = Simulation()
    call, root = simulation.steps(trace := Trace().model().end())
    root.kind = "other"
    simulation.send(root)
    simulation.wait(60)
    simulation.send(call)
    simulation.wait(10)
    assert simulation.engine.runs.closed[trace.trace_id].status == "finished"


def test_ordinary_traffic_is_bounded_and_pushes_out_neither_a_tenant_nor_a_closed_run():
    simulation, job, done = Simulation(config="[limits]\nclosed_spans = 20"), accepted(TENANT), Trace().answer().end()
    simulation.play(done, job, *(accepted({}) for _ in range(100)))
    simulation.wait(10)
    preludes = simulation.engine.state()["preludes"]
    assert len(preludes.keys()) == 20
    assert done.trace_id in simulation.engine.runs.closed
    assert dimensions_of_later_work(simulation, job) == {"tenant": "acme"}
    simulation.play(*(accepted({"tenant.id": "a" * 200}) for _ in range(100)))
    simulation.wait(10)
    assert len(preludes.keys()) == 10


def test_a_prelude_loses_an_erased_value_and_goes_after_a_day():
    simulation, erased, other = Simulation(live=True), accepted(TENANT), accepted({"tenant.id": "other"})
    simulation.play(erased, other)
    simulation.wait(10)
    order = Erasure(id="e", dimension="tenant", digest=digest("tenant", "acme"), author="ops", time=simulation.now)
    simulation.engine.hear(order)
    preludes = simulation.engine.state()["preludes"]
    assert b"acme" not in preludes.dump(erased.trace_id) and b"other" in preludes.dump(other.trace_id)
    simulation.wait(86400)
    assert not preludes.keys()
