"""Probes that every detector should pass."""

import random
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import cycle, islice
from typing import Any

from spanwatch.detectors.base import BaseDetector
from spanwatch.detectors.plugin import Plugin
from spanwatch.testing.simulation import Simulation
from spanwatch.testing.trace import SpanDraft, Trace

ROUND, ROUNDS = 500, 16  # state must stop growing within this many rounds of that many turns, or runs


def check_detector(detector: type[BaseDetector], /, *traces: Trace, **settings: Any) -> None:
    """Raise AssertionError unless the detector is repeatable, survives restarts and keeps its state bounded.

    It is tried on varied runs, and on `traces`: give some that make it fire, if it looks for something particular.
    """
    simulation = partial(Simulation, detector, **settings)
    rng = random.Random(0)
    varied = [_varied(rng, number) for number in range(40)]
    first = _behaviour(simulation(), traces, varied, restarts=False)
    if _behaviour(simulation(), traces, varied, restarts=False) != first:
        raise AssertionError(
            f"{detector.name} is not repeatable: the same spans gave other findings or state the second time. "
            "Use run.now for time, no randomness, and no variable that instances share."
        )
    if _behaviour(simulation(), traces, varied, restarts=True) != first:
        raise AssertionError(
            f"{detector.name} behaves differently after a restart. "
            "Declare all that it remembers with state(...), under annotations that fit the values."
        )
    own = [span for trace in traces for span in trace.spans if span.parent_id]
    _check_growth(detector.name, simulation(), "one run gets longer", _long_run(own))
    _check_growth(detector.name, simulation(), "more runs end", _many_runs(own))


def _behaviour(simulation: Simulation, own: Sequence[Trace], varied: Sequence[Trace], restarts: bool) -> list[object]:
    """The findings, and the state before and after the runs close."""
    for traces in own, varied:
        every = 1 + sum(len(trace.spans) for trace in traces) // 40
        steps = (step for trace in traces for step in simulation.steps(trace))
        for number, step in enumerate(steps):
            simulation.send(step)
            if number % every == 0:
                _check_fields(simulation)
                if restarts:
                    simulation.restart()
    before = _state(simulation)
    simulation.wait(3600)
    return [before, _state(simulation), simulation.findings]


def _instances(simulation: Simulation) -> Iterator[tuple[object, Plugin, BaseDetector]]:
    engine = simulation.engine
    for run in (*engine.runs.open.values(), *engine.runs.closed.values()):
        for plugin in engine.context.run_plugins if run.detectors else ():
            yield (run.key, plugin.key), plugin, (run.detectors or {})[plugin.key]
    for key, instance in engine.fleets.instances.items():
        yield key, instance.plugin, instance.detector


def _state(simulation: Simulation) -> dict[object, object]:
    return {key: deepcopy([getattr(one, name) for name in one.state_fields]) for key, _, one in _instances(simulation)}


def _check_fields(simulation: Simulation) -> None:
    for _, plugin, one in _instances(simulation):
        for name in vars(one).keys() - one.state_fields.keys():
            if not name.startswith("_"):
                raise AssertionError(
                    f"{plugin.key} sets self.{name}, which a restart loses: declare it with state(...)"
                )


def _check_growth(name: str, simulation: Simulation, cause: str, rounds: Iterator[list[Trace]]) -> None:
    before: dict[object, int] = {}
    for done, traces in enumerate(rounds):
        simulation.play(*traces)
        sizes = {key: len(plugin.dump(one)[1]) for key, plugin, one in _instances(simulation)}
        growing = [size for key, size in sizes.items() if size > before.get(key, size) + 64]
        if done and not growing:
            return
        before = sizes
    raise AssertionError(
        f"the state of {name} keeps growing as {cause}, to {max(growing):,} bytes so far. "
        "Keep counts, or only the latest entries."
    )


def _long_run(own: Sequence[SpanDraft]) -> Iterator[list[Trace]]:
    trace, spans = Trace(seed="long"), cycle(own)
    for _ in range(ROUNDS):
        for _ in range(ROUND):
            number = len(trace.spans)
            result = f"page {number}" if number % 7 else ""
            _copy(trace.turn(f"tool_{number}", {"page": number}, result, failed=number % 5 == 0), islice(spans, 1))
        yield [trace]


def _many_runs(own: Sequence[SpanDraft]) -> Iterator[list[Trace]]:
    rng, spans = random.Random(1), cycle(own)

    def one() -> Trace:
        trace = Trace(seed=rng.getrandbits(64)).tool("search", rng.random(), rng.random(), seconds=rng.random())
        return _copy(trace, islice(spans, 2)).answer(input_tokens=rng.randrange(500, 5000)).end()

    return ([one() for _ in range(ROUND)] for _ in range(ROUNDS))


def _copy(trace: Trace, spans: Iterator[SpanDraft]) -> Trace:
    for span in spans:
        trace.span(span.name, span.attributes, seconds=span.end - span.start, failed=span.failed)
    return trace


def _varied(rng: random.Random, number: int) -> Trace:
    """A run with some of everything: repeats, failures, gaps, and facts that are missing."""
    trace = Trace(seed=f"varied {number}", dimensions={"session": f"s{number // 3}"} if number % 2 else None)
    for _ in range(rng.choice([0, 1, 2, 4, 12])):
        trace.model(
            rng.choice(["gpt-4o", "gpt-4o", "unpriced-model"]),
            input_tokens=rng.choice([None, 800, 3000, 90_000]),
            output_tokens=rng.choice([None, 0, 60]),
            finish=rng.choice([None, "tool_calls", "tool_calls", "length"]),
            failed=rng.random() < 0.05,
        )
        trace.tool(
            rng.choice(["search", "send_email", "bash"]),
            rng.choice([None, {"q": "same"}, {"q": rng.random()}]),
            rng.choice([None, "", [], "same", '{"rows": [1, 2', {"rows": [rng.random()]}]),
            seconds=rng.choice([0.0, 0.2, 0.5, 40.0]),
            failed=rng.random() < 0.2,
        )
    trace.answer().score("accuracy", rng.random())
    return trace.end(failed=rng.random() < 0.1) if number % 5 else trace.model()
