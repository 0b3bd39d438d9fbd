"""What the detector of 0.2.0 saved still counts."""

import lzma

import msgspec

from spanwatch.detectors.builtin.loop.detector import Loop
from spanwatch.migrations.baselines import with_monitor
from spanwatch.testing import Simulation, Trace
from tests.detectors.loop.making import MOVE, SEARCH, run
from tests.detectors.loop.test_habits import attempt, repeats_at_kill
from tests.support.samples import DATA


def test_an_open_run_a_habit_and_a_verdict() -> None:
    """Its runs repeated `move` up to 20 times, a kill for `lookup` was wrong, and a run had searched five times."""
    saved = lzma.decompress((DATA / "upgrades/loop-0.2.0.msgpack.xz").read_bytes())
    start, now, stages = msgspec.msgpack.decode(saved)
    simulation = Simulation(Loop, live=True, habit_runs=5)
    simulation.now = start
    steps = simulation.steps(run(*[SEARCH] * 20, trace=Trace(seed="open")))
    simulation.now = now
    for name, entries in stages.items():
        for key, value in entries:
            upgraded = with_monitor(key[0], value) if name == "fleets" else value
            simulation.engine.state()[name].restore(tuple(key) if isinstance(key, list) else key, upgraded)

    [kill] = simulation.send(*steps[2 * 5 :])
    assert (kill.action, kill.span_id) == ("kill", steps[2 * 16 - 1].span_id)
    assert attempt(simulation, [MOVE] * 21) == []
    assert repeats_at_kill(simulation, [("lookup", {}, ["a"])] * 40) == 30
