import random
from types import SimpleNamespace

import pytest

from spanwatch.detectors import Finding, Summary, Totals
from spanwatch.detectors.builtin.cache_miss import CacheMiss
from spanwatch.testing import Simulation, Trace, check_detector


def run(share: float, version: str = "1.0", tokens: int = 10_000) -> Trace:
    cached = {"gen_ai.usage.cache_read.input_tokens": int(tokens * share)}
    trace = Trace(dimensions={"agent_version": version})
    return trace.answer("gpt-4o", input_tokens=tokens, output_tokens=0, seconds=10, attributes=cached).end()


def runs(count: int, share: float, version: str = "1.0", tokens: int = 10_000) -> list[Trace]:
    return [run(share, version, tokens) for _ in range(count)]


def test_a_fall_is_told_with_its_cost_and_version_and_then_resolves() -> None:
    simulation = Simulation(CacheMiss)
    simulation.play(*runs(40, 0.8))
    simulation.restart()
    (finding,) = simulation.play(*runs(30, 0.1, "2.0"))
    assert finding.title == "Prompts have stopped hitting the cache in test-agent"
    assert finding.summary.startswith("80% → 10% of input tokens since version 2.0 appeared at 08:06 UTC. 20 runs so")
    # 7,000 tokens at $1.25 a million more, in a run every ten seconds.
    assert finding.evidence["usd_an_hour"] == pytest.approx(7000 * 1.25e-6 * 360, rel=0.06)
    assert [each.resolved for each in simulation.play(*runs(50, 0.8, "2.1"))] == [True]


@pytest.mark.parametrize(
    "traces",
    [runs(10, 0.8) + runs(40, 0.0), runs(40, 0.1) + runs(40, 0.0), runs(40, 0.8) + runs(40, 0.0, tokens=500)],
    ids=["too few runs", "hardly cached", "too short to cache"],
)
def test_it_stays_quiet(traces: list[Trace]) -> None:
    assert Simulation(CacheMiss).play(*traces) == []


def shares_to_findings(shares: list[float]) -> list[tuple[int, Finding]]:
    """The detector alone, which is quick enough for long streams."""
    detector, found = Simulation(CacheMiss).engine.context.fleet_plugins["cache_miss"].new(), []
    for number, share in enumerate(shares):
        totals = Totals(llm_calls=1, input_tokens=10_000, cached_input_tokens=int(10_000 * share))
        summary = Summary("", "", "agent", "", "finished", 0, 0, 0, 0, False, totals, {}, {}, False, [])
        fleet = SimpleNamespace(now=600.0 * number, agent="agent", subject="", versions={})
        found += [(number, finding) for finding in detector.on_close(fleet, summary) or ()]
    return found


def steady(rng: random.Random, count: int, mean: float, cold: float) -> list[float]:
    return [0.0 if rng.random() < cold else min(1.0, max(0.0, rng.gauss(mean, 0.08))) for _ in range(count)]


@pytest.mark.parametrize("cold", [0.05, 0.3, 0.6])
def test_it_stays_quiet_for_100_000_steady_runs_with_cold_starts(cold: float) -> None:
    assert shares_to_findings(steady(random.Random(1), 100_000, 0.8, cold)) == []


def test_and_for_bursts_of_them_as_after_a_deployment() -> None:
    rng = random.Random(1)
    assert shares_to_findings([share for _ in range(200) for share in steady(rng, 488, 0.8, 0.05) + [0.0] * 12]) == []


@pytest.mark.parametrize("seed", range(20))
def test_a_fall_from_80_to_10_percent_is_found_within_30_runs(seed: int) -> None:
    rng = random.Random(seed)
    found = shares_to_findings(steady(rng, 300, 0.85, 0.06) + steady(rng, 30, 0.1, 0.06))
    assert found and found[0][0] >= 300


def test_a_fall_that_lasts_a_week_becomes_the_usual() -> None:
    found = shares_to_findings([0.8] * 100 + [0.3] * 3000)
    assert (found[-1][0], found[-1][1].resolved) == (100 + 7 * 144, True)


def test_it_is_repeatable_restorable_and_bounded() -> None:
    check_detector(CacheMiss, *runs(35, 0.8), *runs(25, 0.1))
