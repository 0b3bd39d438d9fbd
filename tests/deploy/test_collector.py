"""A real OpenTelemetry Collector, on the configurations that we ship, between an agent and spanwatch."""

import asyncio
import json
import os
import subprocess

import pytest
from aiokafka import AIOKafkaConsumer
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from benchmarks.senders import by_http
from spanwatch.agent import connect
from spanwatch.testing import Trace
from tests.deploy.looping import assert_killed, turn
from tests.support.collector import FOLDER, collector_program, running_collector
from tests.support.waiting import until

NO_METRICS = "yaml:service::telemetry::metrics::level: none"  # or each Collector would want port 8888
TOKEN = "token-of-agents"


def turns_until_killed(collector, server):
    """An agent with only the OpenTelemetry SDK repeats one call, and asks for a signal after each."""
    provider = TracerProvider(resource=Resource({"service.name": "shop-agent"}))
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{collector.url}/v1/traces")))
    with provider.get_tracer("agent").start_as_current_span("invoke_agent") as root:
        trace_id = f"{root.get_span_context().trace_id:032x}"
        for turns in range(1, 81):
            turn(provider)
            signal = server.signal(trace_id, wait=0.02 * turns, action="kill")
            if signal and signal["action"] == "kill":
                assert signal["detector"] == "loop"
                return turns
    return None


@pytest.mark.parametrize("config", sorted(path.name for path in FOLDER.glob("*.yaml")))
def test_the_collector_validates_our_configuration(config):
    environment = os.environ | {"COLLECTOR_TARGET": "127.0.0.1:9092" if "kafka" in config else "http://127.0.0.1:4317"}
    subprocess.run([collector_program(), "validate", f"--config={FOLDER / config}"], env=environment, check=True)


@pytest.mark.parametrize("way", ["http", "grpc"])
def test_an_agent_behind_an_otlp_exporter_is_killed(way, serve, receiver):
    server = serve("--webhook", receiver.url, env={"SPANWATCH_SERVER__TOKENS__AGENT": TOKEN})
    server.token = TOKEN
    variables = {"COLLECTOR_TARGET": f"http://{getattr(server, way)}", "COLLECTOR_TOKEN": TOKEN}
    with running_collector(FOLDER / f"otlp-{way}.yaml", NO_METRICS, **variables) as collector:
        assert turns_until_killed(collector, server)
    receiver.wait(detector="loop", agent="shop-agent")


def test_an_agent_behind_the_kafka_exporter_is_killed_in_every_encoding(serve, kafka, prefix):
    server = serve("--kafka", kafka)
    forms = [("otlp_proto", compression) for compression in ("none", "gzip", "snappy", "lz4", "zstd")]
    for encoding, compression in [*forms, ("otlp_json", "zstd")]:
        with exporting_to(kafka, prefix, encoding=encoding, compression=compression) as collector:
            assert turns_until_killed(collector, server), (encoding, compression)
    assert server.metric("spanwatch_dead_letters_total") == 0


@pytest.mark.parametrize("signals", ["http", pytest.param("kafka", marks=pytest.mark.slow)])
def test_the_agent_library_stops_a_run_whose_spans_go_through_a_collector(signals, serve, kafka, prefix):
    server, provider = serve("--kafka", kafka), TracerProvider()
    source = {"signals": server.url} if signals == "http" else {"signals": f"kafka://{kafka}", "topic_prefix": prefix}
    with exporting_to(kafka, prefix) as collector:
        assert_killed(connect(collector.url, service="shop", provider=provider, **source), provider)
    assert server.metric("spanwatch_spans_total", source="http") == 0


@pytest.mark.slow
def test_a_batch_too_large_for_one_record_arrives_whole_and_unkeyed(serve, kafka, prefix):
    server = serve("--kafka", kafka, config="[runs]\ngrace_seconds = 2")
    traces = [Trace("reader").turn("read", {"page": page}, os.urandom(100_000).hex()).end() for page in range(20)]
    with exporting_to(kafka, prefix) as collector:
        by_http(collector.url, [b"".join(trace.protobuf() for trace in traces)])
        until(lambda: server.metric("spanwatch_spans_total", source="kafka") == 60)
    until(lambda: server.metric("spanwatch_runs_total") == 20)

    async def first_key():
        async with AIOKafkaConsumer(f"{prefix}.in", bootstrap_servers=kafka, auto_offset_reset="earliest") as consumer:
            return (await asyncio.wait_for(consumer.getone(), 60)).key

    assert asyncio.run(first_key()) is None


def exporting_to(kafka, prefix, encoding="otlp_proto", compression="zstd"):
    exporter = {"traces": {"topic": f"{prefix}.in", "encoding": encoding}, "producer": {"compression": compression}}
    changes = "yaml:" + json.dumps({"exporters": {"kafka/spanwatch": exporter}})
    return running_collector(FOLDER / "kafka.yaml", changes, NO_METRICS, COLLECTOR_TARGET=kafka)
