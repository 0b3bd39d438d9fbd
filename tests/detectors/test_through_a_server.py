"""Each main detector, from spans over HTTP to a webhook, on the detectors' default settings."""

import pytest

from spanwatch.testing import Trace
from tests.support.waiting import until

WARMTH = "spanwatch_cost_baseline_warmth"
DETECTORS = ["loop", "truncation", "empty_result", "cost_spike", "tool_failure_rate"]


@pytest.fixture(params=["embedded", pytest.param("kafka", marks=pytest.mark.slow)])
def start(request, serve):
    """Starts one embedded server, or two workers on Kafka."""

    def servers(*args, config=""):
        if request.param == "embedded":
            return [serve(*args, config=config)]
        return [serve(*args, "--kafka", request.getfixturevalue("kafka"), config=config) for _ in range(2)]

    return servers


def lookups(agent, results):
    trace = Trace(agent)
    for result in results:
        trace.turn("get_order", {"id": 1}, result)
    return trace.answer().end()


def history(agent):
    """Ordinary runs, in which one tool call in 50 fails."""
    return [
        Trace(agent).tool("get_order", {"id": n}, f"order {n}", failed=n % 50 == 0).answer(input_tokens=900 + n).end()
        for n in range(200)
    ]


def outage(agent, fail_every):
    return [Trace(agent).tool("get_order", {"id": n}, "text", failed=n % fail_every == 0).end() for n in range(40)]


def test_each_main_detector_fires_beside_a_quiet_case(start, receiver):
    servers = start("--webhook", receiver.url, config="[runs]\ngrace_seconds = 0.5")
    server = servers[0]

    def send(*traces):
        server.send(b"".join(trace.protobuf() for trace in traces))

    learners = ["cost_spike", "quiet-cost_spike", "tool_failure_rate", "quiet-tool_failure_rate"]
    send(*(trace for agent in learners for trace in history(agent)))
    for agent in learners:
        until(lambda agent=agent: any(one.metric(WARMTH, agent=agent) == 1 for one in servers), what="a warm baseline")

    paging = lookups("quiet-loop", [f"page {n} of the order" for n in range(10)])
    send(
        paging,
        Trace("quiet-truncation").answer(output_tokens=200, max_tokens=256).end(),
        lookups("quiet-empty_result", [[], ["found"]]),
        Trace("quiet-cost_spike").model(input_tokens=1500),
        *outage("quiet-tool_failure_rate", fail_every=40),
    )
    # The quiet runs went first, so they have been judged by the time that these are.
    looping = lookups("loop", ["Order 1 has shipped. " * 20] * 10)
    server.send(looping.protobuf(slice(-2)))
    send(
        Trace("truncation").model(finish="length").end(),
        lookups("empty_result", [[]]),
        Trace("cost_spike").model(input_tokens=50_000).end(),
        *outage("tool_failure_rate", fail_every=3),
    )

    for detector in DETECTORS:
        receiver.wait(detector=detector, agent=detector, status="firing")
    assert {(body["agent"], body["detector"]) for body in receiver.bodies()} == {(name, name) for name in DETECTORS}
    assert server.signal(looping.trace_id, wait=30, action="kill")["detector"] == "loop"
    assert server.signal(paging.trace_id) is None


def test_a_spent_budget_signals_a_run_that_is_in_a_long_call(start):
    server = start(config="[detectors.budget]\nsession = { steps = 5 }")[0]
    waiting, spender, other = (Trace(dimensions={"session": session}).model() for session in ("a", "a", "b"))
    server.send(waiting.protobuf() + other.protobuf())
    server.send(spender.turn("search").turn("search").protobuf())
    for trace in spender, waiting:
        assert server.signal(trace.trace_id, wait=30, action="kill")["detector"] == "budget"
    assert server.signal(other.trace_id) is None
