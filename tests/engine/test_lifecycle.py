"""When a run opens, closes, opens again and goes."""

from msgspec.structs import replace

from spanwatch.control.records import FindingRecord
from spanwatch.detectors import Finding, FleetDetector, state
from spanwatch.engine import packing
from spanwatch.testing import Simulation, Trace
from tests.support.samples import healthy, looping


class Closings(FleetDetector):
    count: int = state(0)

    def on_close(self, fleet, run):
        self.count += 1
        return Finding(f"{run.status} with {run.totals.llm_calls}", subject=str(self.count))


def closings(simulation: Simulation) -> list[str]:
    return [found.summary for found in simulation.findings if not found.resolved]


def test_a_run_closes_a_grace_period_after_its_root():
    simulation = Simulation(Closings)
    simulation.play(healthy())
    assert not simulation.wait(4)
    assert [found.summary for found in simulation.wait(2)] == ["finished with 2"]


def test_a_run_with_no_root_closes_when_idle_and_a_new_step_opens_it_with_its_totals():
    simulation, trace = Simulation(Closings), Trace().model()
    simulation.play(trace)
    assert not simulation.wait(590)
    simulation.wait(20)
    simulation.restart()
    simulation.play(trace.wait(700).model().end())
    simulation.wait(10)
    assert simulation.engine.runs.closed[trace.trace_id].totals.llm_calls == 2
    assert closings(simulation) == ["idle with 1"]  # baselines learn from a run once


def test_work_that_outlasts_its_root_is_still_watched():
    simulation, trace = Simulation(), Trace().model().end()
    simulation.play(trace)
    simulation.wait(60)
    trace.wait(60)
    for _ in range(8):
        trace.turn("search", {"q": "x"}, ["the same"]).wait(30)
    assert [found.action for found in simulation.play(trace) if found.detector == "loop"][-1] == "kill"


def test_a_run_that_is_sent_again_after_it_has_gone_draws_nothing():
    simulation, trace = Simulation(config="[limits]\nclosed_spans = 10"), looping().end()
    steps = simulation.steps(trace)
    assert simulation.send(*map(replace, steps))
    simulation.wait(10)
    assert not simulation.engine.runs.closed
    assert not simulation.send(*steps)
    assert not simulation.engine.runs.open


def test_ordinary_traffic_makes_no_run():
    simulation = Simulation(Closings)
    query, root = simulation.steps(Trace().span("SELECT", {"db.system": "sqlite"}).end())
    simulation.send(query, replace(root, kind="other"))
    simulation.wait(10)
    runs = simulation.engine.runs
    assert not (runs.keys() or simulation.findings)


def test_stamped_runs_of_one_trace_are_apart():
    simulation = Simulation()
    steps = simulation.steps(looping(turns=4))
    findings = simulation.send(*(replace(each, run_id=f"{n // 2:016x}") for n, each in enumerate(steps)))
    assert len(simulation.engine.runs.open) == 4
    assert not findings


def test_past_the_limit_of_open_runs_the_oldest_close_and_lose_nothing():
    simulation, traces = Simulation(Closings, "[limits]\nopen_runs = 3"), [Trace().model() for _ in range(5)]
    simulation.play(*traces)
    assert simulation.engine.context.limits_hit["open_runs"] == 2
    simulation.play(traces[0].model())
    assert simulation.engine.runs.open[traces[0].trace_id].totals.llm_calls == 2


def test_an_endless_run_is_cut_off_and_its_neighbour_is_not():
    simulation, endless = Simulation(config="[limits]\nspans_per_run = 3000"), Trace()
    for _ in range(3100):
        endless.model(seconds=0.01)
    simulation.play(endless)
    assert simulation.engine.context.limits_hit["spans_per_run"] == 100
    assert "kill" in [found.action for found in simulation.play(looping())]


def test_a_flood_of_names_does_not_push_out_an_established_baseline():
    simulation = Simulation(Closings, "[limits]\nnames = 10")
    simulation.play(*(healthy("regular") for _ in range(25)), *(healthy(f"once-{n}") for n in range(100)))
    simulation.wait(10)
    instances = {key: each for key, each in simulation.engine.fleets.instances.items() if key[0] == "closings"}
    assert instances["closings", "regular", ""].detector.count == 25
    assert len(instances) <= 12
    assert simulation.engine.context.limits_hit["names"] >= 89


def test_runs_that_are_packed_between_their_steps_give_the_same_findings_and_totals(monkeypatch):
    def play(room: int):
        monkeypatch.setattr(packing, "UNPACKED_SPANS", room)
        simulation, trace = Simulation(live=True), looping(seed=1).model(finish="length")
        for step in simulation.steps(trace):
            simulation.send(step)
            simulation.engine.advance(simulation.now)
        assert bool(simulation.engine.runs.open[trace.trace_id].packed) == (room == 0)
        simulation.wait(700)
        return simulation.findings, simulation.engine.runs.closed[trace.trace_id].totals

    assert play(0) == play(1000)


def test_a_batch_of_many_runs_has_few_unpacked_at_a_time_and_finds_the_same(monkeypatch):
    monkeypatch.setattr(packing, "RUNS_IN_USE", 2)
    traces = [looping(seed=seed) for seed in range(5)]

    def play(room: int):
        monkeypatch.setattr(packing, "UNPACKED_SPANS", room)
        simulation = Simulation(live=True)
        runs = simulation.engine.runs
        runs.take([step for turn in zip(*map(simulation.steps, traces), strict=True) for step in turn])
        assert room or sum(not run.packed for run in runs.open.values()) <= 2
        return [(found.id, found.action) for found in runs.drain().records if isinstance(found, FindingRecord)]

    assert play(0) == play(1000) != []
