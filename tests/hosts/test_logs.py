"""Logs and metrics on a real server's ports."""

import gzip
import os
import subprocess
import sys

import pytest
from opentelemetry.exporter.otlp.proto.grpc import _log_exporter as grpc_logs
from opentelemetry.exporter.otlp.proto.grpc import metric_exporter as grpc_metrics
from opentelemetry.exporter.otlp.proto.http import _log_exporter as http_logs
from opentelemetry.exporter.otlp.proto.http import metric_exporter as http_metrics
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.metrics.export import MetricExportResult, MetricsData
from opentelemetry.trace import NonRecordingSpan, SpanContext, set_span_in_context

from spanwatch.testing import Trace
from tests.docs import blocks
from tests.engine.test_logs import conversation
from tests.support import logs
from tests.support.files import files_with
from tests.support.waiting import until

CONFIG = """
[server.tokens]
agent = "for-agents"
operator = "for-people"

[limits]
request_bytes = 100_000

[runs]
grace_seconds = 1

[detectors.quality.floors]
relevance = 0.5
"""
TOKEN = {"authorization": "Bearer for-agents"}
JSON = {"Content-Type": "application/json"}


def test_a_flagged_run_is_recorded_from_its_logs(serve):
    server = serve(config="[recording]\notlp = true\n[runs]\ngrace_seconds = 0.2")
    for _ in range(6):  # the order must not rest on the random ids of the spans
        trace, calls = conversation(["[]"], "It costs $12.95.")
        records = [record for number, call in enumerate(calls) for record in logs.one_each(trace, number, *call)]
        assert server.request("POST", "/v1/logs", logs.as_json(*records), JSON).status == 200
        server.send(trace.protobuf())
        path = f"/api/runs/{trace.trace_id}/transcript"
        until(lambda path=path: server.get(path).status == 200)
        said = [(message["role"], message["text"]) for message in server.get(path).json()["messages"]]
        assert [role for role, _ in said] == ["user", "call", "result", "model"]
        assert said[-1] == ("model", "It costs $12.95.")


def findings(server, trace):
    answer = server.get(f"/api/runs/{trace.trace_id}")
    return {(one["detector"], one["action"]) for one in answer.json()["findings"]} if answer.status == 200 else set()


@pytest.mark.parametrize("host", ["embedded", "kafka"])
def test_logs_reach_the_detectors_and_no_file(serve, host, request):
    server = serve(*(["--kafka", request.getfixturevalue("kafka")] if host == "kafka" else []), config=CONFIG)
    server.token = "for-people"
    trace, calls = conversation(["[]"], "I found no CANARY, but it costs $12.95.")
    for record in logs.one_each(trace, 1, *calls[1]):
        body = gzip.compress(logs.as_json(record))
        assert server.request("POST", "/v1/logs", body, JSON | {"Content-Encoding": "gzip"})[:2] == (200, b"{}")
    server.send(trace.protobuf())
    until(lambda: ("empty_result", "notify") in findings(server, trace))

    span = NonRecordingSpan(SpanContext(int(trace.trace_id, 16), int(trace.root_id, 16), is_remote=True))
    for exporter, value in (
        (http_logs.OTLPLogExporter(f"{server.url}/v1/logs", headers=TOKEN), 0.9),
        (grpc_logs.OTLPLogExporter(server.grpc, insecure=True, headers=TOKEN), 0.2),
    ):
        provider = LoggerProvider()
        provider.add_log_record_processor(SimpleLogRecordProcessor(exporter))
        logger = provider.get_logger("judge")
        logger.emit(body="The CANARY disk is full.")
        attributes = {"gen_ai.evaluation.name": "relevance", "gen_ai.evaluation.score.value": value}
        logger.emit(event_name="gen_ai.evaluation.result", attributes=attributes, context=set_span_in_context(span))
        provider.shutdown()
    until(lambda: ("quality", "notify") in findings(server, trace))

    for exporter in (
        http_metrics.OTLPMetricExporter(f"{server.url}/v1/metrics", headers=TOKEN),
        grpc_metrics.OTLPMetricExporter(server.grpc, insecure=True, headers=TOKEN),
    ):
        assert exporter.export(MetricsData([])) == MetricExportResult.SUCCESS
        exporter.shutdown()
    counts = [server.metric("spanwatch_log_records_total", outcome=outcome) for outcome in ("read", "dropped")]
    assert (counts, server.metric("spanwatch_dropped_metric_requests_total")) == ([6, 2], 2)
    assert len(server.get("/api/runs").json()["runs"]) == 1
    assert server.get(f"/runs/{trace.trace_id}").status == 200

    assert server.request("POST", "/v1/logs", b"{CANARY", JSON).json()["message"].startswith("not an OTLP JSON request")
    for path in ("/v1/logs", "/v1/metrics"):
        assert server.request("POST", path, b" " * 100_001, JSON).status == 413
        assert server.request("POST", path, b"{}", {"Content-Type": "text/plain"}).status == 415
        assert server.request("POST", path, b"{}", JSON | {"Authorization": "Bearer wrong"}).status == 401
    server.stop()
    assert not files_with(server.directory, "CANARY")


def test_the_example_in_the_manual(serve):
    server = serve(config="[detectors.quality.floors]\nrelevance = 0.5")
    trace = Trace().answer().end()
    server.send(trace.protobuf())
    enter = (
        "from opentelemetry import context, trace\n"
        f"ids = trace.SpanContext(0x{trace.trace_id}, 0x{trace.root_id}, True)\n"
        "context.attach(trace.set_span_in_context(trace.NonRecordingSpan(ids)))\n"
    )
    env = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": server.url}
    subprocess.run(
        [sys.executable, "-c", enter + blocks("guides/connect/otlp.md#logs", "python")[0]],
        env=env,
        check=True,
        timeout=60,
    )
    until(lambda: ("quality", "notify") in findings(server, trace))
