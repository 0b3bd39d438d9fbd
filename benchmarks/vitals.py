"""What the detector `vitals` adds to a span's cost, and how large its state gets."""

import time
import tracemalloc

from msgspec import Raw, msgpack

from benchmarks import loads
from benchmarks.bench import Bench
from benchmarks.table import Table, at_most
from spanwatch.detectors.builtin.vitals.agent import AgentVitals, Measure
from spanwatch.detectors.builtin.vitals.model import ModelVitals, SampledCall
from spanwatch.engine.context import Context
from spanwatch.engine.fleet import Fleets
from spanwatch.engine.observation import Observation
from spanwatch.settings import Settings


def vitals(bench: Bench) -> None:
    share(bench)
    state(bench.size(50_000))


def share(bench: Bench) -> None:
    table = Table("Replay with and without `vitals`", "Load", "Without, µs", "With, µs", "More", "Target")
    short = loads.generated("runs of two spans", bench.size(20_000), steps=2)
    for load in (bench.lean, bench.captures, *bench.real, short):
        without, ours = bench.cpu(load, "replay-without-vitals", "replay")
        more = 100 * (ours / without - 1)
        table.row(load.name, f"{without * 1e6:.1f}", f"{ours * 1e6:.1f}", f"{more:+.0f}%", at_most(more, 10, "%"))


def state(runs: int) -> None:
    """Memory is what Python allocates to restore the saved state."""
    table = Table("The state of `vitals`", "Runs, each with its own", "Instances", "Saved, kB", "In memory, kB")
    for label in ("agent", "tenant", "agent_version"):
        fleets = _after_runs(runs, label)
        saved = {key: data for key in fleets.instances if (data := fleets.dump(key))}
        restored = Fleets(fleets.context)
        tracemalloc.start()
        for key, data in saved.items():
            restored.restore(key, data)
        memory, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        size = sum(map(len, saved.values()))
        table.row(f"{runs:,}, {label}", f"{len(saved):,}", f"{size / 1000:,.0f}", f"{memory / 1000:,.0f}")


def _after_runs(runs: int, label: str) -> Fleets:
    """A fleet stage that has heard of a healthy run a second, each with a new value of the label."""
    fleets, start = Fleets(Context(Settings())), time.time()
    for number in range(runs):
        labels = {"agent": "shop", "model": "gpt-4o", label: f"name-{number}"}
        agent, tokens = labels.pop("agent"), 5000 + number % 997
        call: SampledCall = agent, False, "", 2.0, 80
        run: Measure = labels, tokens * 3e-6, tokens, 9, tokens / 5, None, None, False, False, []
        for key, value in (((ModelVitals.name, "", "gpt-4o"), call), ((AgentVitals.name, agent, ""), run)):
            fleets.take([Observation(0, 0, *key, "on_report", "", None, start + number, Raw(msgpack.encode(value)))])
        fleets.changed()
    return fleets
