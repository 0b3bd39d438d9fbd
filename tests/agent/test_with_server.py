"""The library against the real server, embedded and on Kafka."""

import sys

import pytest
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from spanwatch.agent import Budget, KafkaSpanExporter, RunKilled, connect
from tests.frameworks.stopping import PATIENT, check_stopping, stored_run
from tests.support.waiting import until

SOON = "[detectors.loop]\nkill_at = 7"  # which still leaves time for a hint
REFUND_SPREE = """
from spanwatch.detectors import Detector, Finding, Run, Step, state


class RefundSpree(Detector):
    limit: int = 2
    refunds: int = state(0)

    def on_step(self, run: Run, step: Step) -> Finding | None:
        if step.kind == "tool" and step.name == "refund":
            self.refunds += 1
            if self.refunds > self.limit:
                return Finding(f"{self.refunds} refunds in one run", action="notify")
        return None
"""


@pytest.fixture
def over_kafka(kafka, prefix):
    return {"url": f"kafka://{kafka}", "topic": f"{prefix}.in", "topic_prefix": prefix}


def test_pydantic_ai_is_stopped_by_the_embedded_server(serve):
    check_stopping(sys.executable, "with_pydantic_ai", "Pydantic AI", serve(config=SOON), "async")


def test_pydantic_ai_is_stopped_over_kafka(serve, kafka, over_kafka):
    check_stopping(
        sys.executable,
        "with_pydantic_ai",
        "Pydantic AI",
        serve("--kafka", kafka, config=SOON),
        "async",
        **over_kafka,
    )


def test_a_kill_arrives_after_the_server_has_been_restarted_mid_run(serve, shop):
    server = serve(config='[server.tokens]\nagent = "for-agents"\noperator = "for-people"')
    server.token = "for-people"
    watch = connect(server.url, service="shop-agent", token="for-agents", provider=shop.provider)
    with pytest.raises(RunKilled) as stop, watch.run() as run:
        shop.turn()
        assert watch.ready(30) and watch.flush()
        server.kill()
        until(lambda: not watch.ready())
        for page in range(5):
            shop.turn("read", page, f"Chapter {'ABCDE'[page]}")
        server.start()
        shop.keep_going()
    assert stop.value.detector == "loop"
    assert watch.flush() and watch.stats.dropped == 0
    tools = sum(
        span.attributes.get("gen_ai.operation.name") == "execute_tool" and "spanwatch.refused" not in span.attributes
        for span in shop.ended
    )
    until(lambda: stored_run(server, run.trace_id)["run"]["tool_calls"] == tools)


def test_budgets_and_operators(plain_server, shop):
    server = plain_server
    watch = connect(server.url, service="shop-agent", provider=shop.provider)
    with pytest.raises(RunKilled) as stop, watch.run(budget=Budget(tokens=3000)):
        shop.keep_going(looping=False)
    assert stop.value.detector == "budget"

    with pytest.raises(RunKilled, match="asked to leave"), watch.run(session="chat-81"):
        shop.turn()
        watch.flush()
        assert server.cli("kill", "--session", "chat-81", "--reason", "asked to leave").returncode == 0
        shop.keep_going(looping=False)


@pytest.mark.parametrize(
    "way", ["embedded", *(pytest.param(way, marks=pytest.mark.slow) for way in ("worker", "topics"))]
)
def test_a_run_that_takes_its_hint_counts_as_steered_and_as_recovered(serve, shop, request, way):
    arguments = () if way == "embedded" else ("--kafka", request.getfixturevalue("kafka"))
    server = serve(*arguments, config=f"{PATIENT}\n[runs]\ngrace_seconds = 0.2")
    route = request.getfixturevalue("over_kafka") if way == "topics" else {"url": server.url}
    with connect(**route, service="shop-agent", provider=shop.provider) as watch:
        assert watch.ready(30)
        for takes_it in (False, True):
            with watch.run() as run:
                while not server.signal(run.trace_id, wait=0.1):
                    shop.turn()
                    watch.flush()
                if takes_it:
                    until(run.hint)
                shop.turn("read", 1, "Chapter A")

    def counts() -> list[tuple[int, int, int]]:
        agents = server.get("/api/agents").json()["agents"]
        return [(agent["runs"], agent["steered_runs"], agent["recovered_runs"]) for agent in agents]

    until(lambda: counts() == [(2, 1, 1)])
    assert b"1 took a hint, and 1 recovered" in server.get("/agents").body


def test_a_custom_detector_fed_by_the_exporter_reaches_slack(serve, kafka, prefix, shop, receiver, tmp_path):
    (tmp_path / "my_detectors.py").write_text(REFUND_SPREE)
    serve("--kafka", kafka, "--detector", "my_detectors:RefundSpree", "--slack", receiver.url)
    shop.provider.add_span_processor(BatchSpanProcessor(KafkaSpanExporter(kafka, topic=f"{prefix}.in")))
    with shop.span("invoke_agent shop"):
        for order in range(3):
            shop.turn("refund", order, f"Refunded order {order}.")
    shop.provider.force_flush()
    receiver.wait()
    assert b"3 refunds in one run" in receiver.requests[0].body
