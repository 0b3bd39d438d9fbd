"""Spans that make no sense change nothing for other runs."""

import math

import pytest

from spanwatch.control.records import FindingRecord
from spanwatch.settings import Settings
from spanwatch.streams.replay import Replay
from spanwatch.testing import Trace
from tests.support.samples import healthy, looping

START = 1.8e9


def counts(value) -> bytes:
    usage = {"gen_ai.usage.input_tokens": value, "gen_ai.usage.output_tokens": value, "gen_ai.usage.cost": value}
    return Trace("shop-agent", start=START + 1500).model(attributes=usage).end().protobuf()


def cycle() -> bytes:
    request = healthy(start=START + 1500).request()
    spans = request.resource_spans[0].scope_spans[0].spans
    for span, other in zip(spans, [*spans[1:], spans[0]], strict=True):
        span.parent_span_id = other.span_id
    return request.SerializeToString()


def bad_ids() -> bytes:
    request = looping(start=START + 1500).request()
    for span in request.resource_spans[0].scope_spans[0].spans:
        span.trace_id = bytes(16)
    return request.SerializeToString()


NONSENSE = {
    **{f"count {value}": counts(value) for value in (-5, 2**62, 1e300, math.nan, math.inf, "lots")},
    "a clock in 1971": healthy(start=4e7).protobuf(),
    "a clock in 2300": healthy(start=1.04e10).protobuf(),
    "a cycle of parents": cycle(),
    "bad ids": bad_ids(),
}


def outcome(nonsense: list[bytes], arrival: float | None) -> dict:
    """Of 150 ordinary runs, then a run that is going while the nonsense comes, and then a costly one."""
    traces = [healthy(start=START + 10 * n, seed=n) for n in range(150)]
    going, costly = looping(start=START + 1495, seed=1000), Trace("shop-agent", start=START + 1600, seed=1001)
    requests = [*(trace.protobuf() for trace in traces), going.protobuf(slice(6)), *nonsense]
    requests += [going.protobuf(slice(6, None)), costly.model(input_tokens=50_000).end().protobuf()]
    replay, ours = Replay(Settings()), {trace.trace_id for trace in (*traces, going, costly)}
    batches = (replay.intake.protobuf(data, arrival and arrival + 10 * n).steps for n, data in enumerate(requests))
    results = [result for result in replay.run(batches) if result.trace_id in ours]
    findings = {result.id: result.detector for result in results if isinstance(result, FindingRecord)}
    return findings | {result.trace_id: result.totals for result in results if not isinstance(result, FindingRecord)}


@pytest.mark.parametrize("arrival", [None, START + 1e6], ids=["from files", "live"])
@pytest.mark.parametrize("kind", NONSENSE)
def test_nonsense_harms_no_baseline_and_no_other_run(kind, arrival):
    clean = outcome([], arrival)
    assert {"cost_spike", "loop"} <= {value for value in clean.values() if isinstance(value, str)}
    assert outcome([NONSENSE[kind]] * 3, arrival) == clean
