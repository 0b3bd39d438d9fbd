"""Detection delay and false alarms of `tool_failure_rate` and `cost_spike`, in a seeded simulation on the real engine.

    python -m benchmarks.detection [--seed N] [--scale X]

Exits 1 if a target is missed.
"""

import argparse
import random
import statistics
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple

from spanwatch.control.records import FindingRecord
from spanwatch.detectors import Detector, Step
from spanwatch.detectors.builtin.cost_spike import CostSpike
from spanwatch.detectors.builtin.tool_failure_rate import ToolFailureRate
from spanwatch.protocol.step import Kind
from spanwatch.testing import Simulation

CALLS_A_RUN = 10  # model calls, in the runs of the cost trials
Draw = Callable[[], float]


class Row(NamedTuple):
    what: str
    value: float
    below: float | None = None  # the target, if there is one


class Traffic:
    """Runs of one agent, one after another. Steps go straight to the engine: millions of spans would take long."""

    def __init__(self, detector: type[Detector]) -> None:
        self._simulation = Simulation(detector)
        self._ids = count(1)

    def run(self, kind: Kind, calls: Iterable[dict[str, Any]]) -> Iterator[list[FindingRecord]]:
        """What each call brings."""
        trace, start = f"{next(self._ids):032x}", self._simulation.now
        for facts in calls:
            now = self._simulation.now
            step = Step(trace, f"{next(self._ids):016x}", "root", "agent", kind, "name", now, now + 1, now, **facts)
            yield self._simulation.send(step)
        now = self._simulation.now
        self._simulation.send(Step(trace, "root", "", "agent", "agent", "agent", start, now, now))

    def tool_calls(self, rng: random.Random, rate: float, calls: int, per_run: int) -> Iterator[list[FindingRecord]]:
        for _ in range(calls // per_run):
            yield from self.run("tool", ({"failed": rng.random() < rate} for _ in range(per_run)))

    def spend(self, usd: float, calls: int = 1) -> list[bool]:
        """For each call of a run with this total cost, whether it brought a notification."""
        facts = [{"cost_usd": usd / calls, "input_tokens": 1000}] * calls
        return [notifies(found) for found in self.run("model", facts)]


def notifies(found: list[FindingRecord]) -> bool:
    return any(finding.action == "notify" for finding in found)


def resolves(found: list[FindingRecord]) -> bool:
    return any(finding.resolved for finding in found)


def first(calls: Iterable[list[FindingRecord]], event: Callable[[list[FindingRecord]], bool]) -> float:
    return next((number for number, found in enumerate(calls, 1) if event(found)), float("inf"))


def failure_delays(rng: random.Random, trials: int) -> Iterator[Row]:
    for history, per_run, target in (200, 1, 25), (1000, 1, 25), (1000, 5, 25), (1000, 20, None):
        delays, recoveries = [], []
        for _ in range(trials):
            traffic = Traffic(ToolFailureRate)
            list(traffic.tool_calls(rng, 0.02, history, per_run))
            delays.append(first(traffic.tool_calls(rng, 0.3, 1000, per_run), notifies))
            recoveries.append(first(traffic.tool_calls(rng, 0.02, 1000, per_run), resolves))
        setting = f"after {history:,} healthy calls, {per_run} a run"
        yield Row(f"2% to 30% {setting}: median calls to notify", statistics.median(delays), target and target + 0.5)
        if (history, per_run) == (1000, 1):
            yield Row("  90th percentile", statistics.quantiles(delays, n=10)[-1])
            yield Row("  median calls to resolve, once back at 2%", statistics.median(recoveries))


def failure_false_alarms(rng: random.Random, tools: int) -> Iterator[Row]:
    for rate, target in (0.02, 1), (0.1, None), (0.2, None):
        # Each tool starts with no history, where false alarms are likeliest.
        alarms = sum(sum(map(notifies, Traffic(ToolFailureRate).tool_calls(rng, rate, 5000, 5))) for _ in range(tools))
        what = f"steady {rate:.0%}: false alarms in 100,000 calls ({alarms} in {tools * 5000:,})"
        yield Row(what, alarms / tools * 20, target)


def warmed(draw: Draw, runs: int = 1000) -> Traffic:
    traffic = Traffic(CostSpike)
    for _ in range(runs):
        traffic.spend(draw())
    return traffic


def cost_false_alarms(rng: random.Random, agents: int) -> Iterator[Row]:
    shapes: dict[str, Draw] = {
        "lognormal, sigma 0.5": lambda: rng.lognormvariate(0, 0.5),
        "lognormal, sigma 1": lambda: rng.lognormvariate(0, 1),
        "Pareto, alpha 1.5": lambda: rng.paretovariate(1.5),
    }
    for name, draw in shapes.items():
        fleets = (Traffic(CostSpike) for _ in range(agents))
        alarms = sum(any(traffic.spend(draw())) for traffic in fleets for _ in range(2000))
        yield Row(f"{name}: healthy runs notified in 1,000 ({alarms} in {agents * 2000:,})", alarms / agents / 2)


def cost_delays(rng: random.Random, trials: int) -> Iterator[Row]:
    def usual() -> float:
        return rng.lognormvariate(0, 0.5)

    def runaway(traffic: Traffic) -> float:
        """It goes on at the pace of a median run, which costs 1."""
        calls = traffic.spend(50, 50 * CALLS_A_RUN)
        return calls.index(True) + 1 if any(calls) else float("inf")

    clean, poisoned, settled = [], [], []
    for _ in range(trials):
        traffic = warmed(usual)
        clean.append(runaway(traffic))
        for _ in range(1000):
            traffic.spend(1000 if rng.random() < 0.02 else usual())
        poisoned.append(runaway(traffic))
        traffic = warmed(usual)
        settled.append(sum(any(traffic.spend(20 * usual())) for _ in range(500)))
    yield Row(
        f"a runaway, where a median run has {CALLS_A_RUN} calls: median calls to notify", statistics.median(clean)
    )
    yield Row("  after 1,000 runs of which 2% cost 1,000 times the median", statistics.median(poisoned))
    yield Row("costs rise 20-fold for good: median runs notified among the next 500", statistics.median(settled))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of trials")
    args = parser.parse_args()
    missed = False
    for title, measure, trials in (
        ("tool_failure_rate: delay", failure_delays, 200),
        ("tool_failure_rate: false alarms", failure_false_alarms, 200),
        ("cost_spike: delay", cost_delays, 20),
        ("cost_spike: false alarms", cost_false_alarms, 25),
    ):
        print(title)
        for row in measure(random.Random(args.seed), max(2, round(trials * args.scale))):
            met = row.below is None or row.value < row.below
            missed |= not met
            verdict = "" if row.below is None else f"  target {int(row.below)}: {'met' if met else 'MISSED'}"
            print(f"  {row.what:84}{row.value:8.1f}{verdict}", flush=True)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
