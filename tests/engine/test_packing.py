"""A run that is packed between its steps gives the same answers as one that is not."""

import random

import pytest
from msgspec.structs import replace

from spanwatch.engine import packing
from spanwatch.engine.engine import Engine
from spanwatch.engine.run import RunState
from spanwatch.settings import Settings
from tests.engine.test_totals import captured_traces, model


def rounded(totals):
    return replace(totals, cost_usd=round(totals.cost_usd or 0, 9))


def follow(steps, packs, monkeypatch) -> list:
    """What the runs count after each step, and at the end both as they stand and as they are saved."""
    monkeypatch.setattr(packing, "UNPACKED_SPANS", 0)
    engine, seen = Engine(Settings(), lambda: 0.0), []
    for step, pack in zip(steps, packs, strict=True):
        engine.take([replace(step, arrival=0.0)])
        if pack:
            engine.advance(0.0)
        run = engine.runs.open[step.trace_id + step.run_id]
        seen += [rounded(run.totals), rounded(run.firm_totals())]
    for run in engine.runs.open.values():
        seen += [RunState.restore(run.dump(), engine.context, run.observe).calls(), run.calls(), run.spans]
    return seen


@pytest.mark.parametrize("seed", range(3))
def test_real_traces_in_any_order_and_with_repeats(seed, monkeypatch):
    rng, steps = random.Random(seed), []
    for number, trace in enumerate(captured_traces()):
        mixed = sorted(trace, key=lambda step: step.end) + rng.choices(trace, k=2)
        steps += [replace(step, trace_id=str(number)) for step in (rng.sample(mixed, len(mixed)) if seed else mixed)]
    packs = [rng.random() < 0.8 for _ in steps]
    assert follow(steps, packs, monkeypatch) == follow(steps, [False] * len(steps), monkeypatch)


def test_in_a_crowd_short_runs_are_packed_before_long_ones(monkeypatch):
    monkeypatch.setattr(packing, "UNPACKED_SPANS", 20)
    engine = Engine(Settings(), lambda: 0.0)
    for trace, length in {"long": 50, "short": 3, "too long": 50}.items():
        calls = [model(str(number), "root", number, number + 0.5) for number in range(length)]
        engine.take(replace(call, trace_id=trace, arrival=0.0) for call in calls)
    engine.advance(0.0)
    assert [key for key, run in engine.runs.open.items() if run.packed] == ["short", "too long"]
