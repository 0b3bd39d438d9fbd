"""A seeded crowd of runs, and what `replay` makes of it, for the fault tests."""

import json
import random
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from spanwatch.control.records import FindingRecord
from spanwatch.settings import load_settings
from spanwatch.streams.replay import Replay
from spanwatch.testing import Trace
from tests.support.samples import healthy, looping
from tests.support.server import Server

TOTALS = ("llm_calls", "tool_calls", "tool_errors", "empty_results", "truncated_calls", "input_tokens", "output_tokens")
WITHOUT_FLEET_STATE = ("loop", "truncation", "empty_result", "refund_spree")

DETECTORS = '''
from spanwatch.detectors import Detector, Finding, FleetDetector, state


class RefundSpree(Detector):
    refunds: int = state(0)

    def on_step(self, run, step):
        if step.kind == "tool" and step.name == "refund":
            self.refunds += 1
            if self.refunds > 2:
                return Finding(f"{self.refunds} refunds in one run")


class Census(FleetDetector):
    """Counts every tool call and run, and says so when asked. Anything lost or counted twice shows."""

    per_agent = False
    kinds = ("tool",)
    tools: int = state(0)
    runs: int = state(0)

    def on_step(self, fleet, step):
        if step.name == "census":
            return Finding(f"{self.tools} tools, {self.runs} runs", subject=step.trace_id)
        self.tools += 1

    def on_close(self, fleet, run):
        self.runs += run.agent != "census"
'''
FLAGS = ("--detector", "crowd:RefundSpree", "--detector", "crowd:Census")


def _run(rng: random.Random, number: int, start: float) -> Trace:
    agent, options = f"agent-{number % 7}", {"seed": rng.getrandbits(64), "start": start}
    match rng.choices(["healthy", "long", "loop", "cut", "empty", "refunds"], [40, 40, 5, 5, 5, 5])[0]:
        case "healthy":
            return healthy(agent, **options)
        case "loop":
            # A kill comes only after a hint, so it needs turns to spare when an outage reorders the spans.
            return looping(agent, turns=24, **options).end()
        case "cut":
            return Trace(agent, **options).turn("get_order", {"id": 1}, "order 1").model(finish="length").end()
        case "empty":
            tool = f"search_{number}"  # of its own, or a server would learn that it is usually empty
            return Trace(agent, **options).turn(tool, {"q": "x"}, "[]").answer(output_tokens=400).end()
        case kind:
            trace = Trace(agent, **options)
            for turn in range(rng.randint(2, 4 if kind == "refunds" else 6)):
                tool = "refund" if kind == "refunds" else "get_order"
                trace.model(input_tokens=rng.randint(500, 3000)).tool(tool, {"id": turn}, f"order {turn} is done")
            return trace.answer().end()


class Workload:
    """Requests mix the spans of the runs that are going, and some are sent twice."""

    def __init__(self, runs: int, seed: int, at_once: int = 200, spans_a_request: int = 50) -> None:
        rng, start = random.Random(seed), time.time() - 60
        waiting = [_run(rng, number, start) for number in range(runs)]
        going: list[tuple[Trace, int]] = []
        spans = []
        while waiting or going:
            while waiting and len(going) < at_once:
                going.append((waiting.pop(), 0))
            trace, sent = going.pop(rng.randrange(len(going)))
            spans.append(trace.protobuf(slice(sent, sent + 1)))
            if sent + 1 < len(trace.spans):
                going.append((trace, sent + 1))
        self.requests: list[bytes] = []
        for at in range(0, len(spans), spans_a_request):
            self.requests += [b"".join(spans[at : at + spans_a_request])] * (2 if rng.random() < 0.03 else 1)

    def replayed(self) -> tuple[dict[str, tuple[Any, ...]], list[FindingRecord]]:
        replay = Replay(load_settings(load=["crowd:RefundSpree"]))
        results = list(replay.run(replay.intake.protobuf(request, 1.0).steps for request in self.requests))
        totals = {
            run.trace_id: (*(getattr(run.totals, name) for name in TOTALS), round(run.totals.cost_usd, 9))
            for run in results
            if not isinstance(run, FindingRecord)
        }
        return totals, [finding for finding in results if isinstance(finding, FindingRecord)]


def stored_runs(server: Server) -> list[Any]:
    runs = [json.loads(line) for line in server.cli("export").stdout.splitlines()]
    return [run for run in runs if run["status"] != "open" and run["agent"] != "census"]


def totals_of(runs: list[Any]) -> dict[str, tuple[Any, ...]]:
    totals = {run["trace_id"]: (*(run[name] for name in TOTALS), round(run["cost_usd"], 9)) for run in runs}
    assert len(totals) == len(runs), "a run is stored twice"
    return totals


def ids_of(findings: Iterable[FindingRecord]) -> dict[tuple[str | None, str, str], set[str]]:
    """For each run, detector and action, the ids under which it was reported."""
    ids = defaultdict(set)
    for finding in findings:
        if finding.scope == "run" and finding.detector in WITHOUT_FLEET_STATE:
            ids[finding.trace_id, finding.detector, finding.action].add(finding.id)
    return dict(ids)


def census() -> Trace:
    return Trace("census").tool("census", {}, "asked")
