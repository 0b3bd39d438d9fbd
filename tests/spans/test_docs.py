"""The examples in the manual's pages on frameworks, spans and prices."""

import os
import re
import subprocess
import sys
from urllib.request import Request, urlopen

import pytest

from spanwatch.intake.files.reading import read_files
from spanwatch.intake.otlp import Intake
from spanwatch.prices import Prices
from spanwatch.settings import load_settings
from spanwatch.testing import Trace
from tests.docs import ROOT, blocks
from tests.spans.otlp import CHAT, step_of
from tests.support.collector import running_collector
from tests.support.waiting import until

OTLP = "guides/connect/otlp.md"
NO_METRICS = "yaml:service::telemetry::metrics::level: none"


def settings_on(page, tmp_path):
    (tmp_path / "settings.toml").write_text(blocks(page, "toml")[0])
    return load_settings(tmp_path / "settings.toml")


def run_the_hand_written_agent(endpoint, server):
    variables = dict(re.findall(r"export (\w+)=(\S+)", blocks(OTLP, "sh")[0]))
    export, agent = blocks(f"{OTLP}#send-spans", "python")
    environment = os.environ | variables | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
    subprocess.run([sys.executable, "-c", export + agent], env=environment, check=True)
    (found,) = until(lambda: [d for d in server.get("/api/doctor").json()["diagnoses"] if "agent" in d["spans"]])
    assert (found["agent"], found["spans"]) == ("shop-agent", {"tool": 1, "agent": 1})
    assert "content_off" not in [problem["code"] for problem in found["problems"]]


def test_sending_spans(serve):
    server = serve()
    run_the_hand_written_agent(server.url, server)


@pytest.mark.slow
def test_behind_a_collector(serve, tmp_path):
    server = serve()
    (tmp_path / "collector.yaml").write_text(blocks(OTLP, "yaml")[0])
    with running_collector(tmp_path / "collector.yaml", NO_METRICS, COLLECTOR_TARGET=server.url) as collector:
        run_the_hand_written_agent(collector.url, server)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["json", "proto", "json, compression: zstd", "proto, compression: zstd"])
def test_a_real_collectors_files(tmp_path, options):
    path, data = tmp_path / "spans", Trace().turn("search", {"q": "x"}, "one hit").answer().end().protobuf()
    (tmp_path / "collector.yaml").write_text(
        "receivers: {otlp: {protocols: {http: {endpoint: '${env:COLLECTOR_HTTP}'}}}}\n"
        f"exporters: {{file: {{path: '{path}', flush_interval: 10ms, format: {options}}}}}\n"
        "service: {pipelines: {traces: {receivers: [otlp], exporters: [file]}}}\n"
    )
    with running_collector(tmp_path / "collector.yaml", NO_METRICS) as collector:
        urlopen(Request(f"{collector.url}/v1/traces", data, {"Content-Type": "application/x-protobuf"})).close()
        until(lambda: path.stat().st_size)
    assert list(read_files([path], Intake())) == [Intake().protobuf(data, None)]


def test_the_vercel_set_up_is_that_of_the_example():
    example = (ROOT / "packages" / "spanwatch-js" / "example" / "agent.ts").read_text()
    for line in blocks("guides/connect/frameworks.md", "typescript")[0].splitlines():
        assert re.search(re.escape(line).replace(r"\{\ ", r"\{ .*").replace(r"\ \}", r".* \}"), example), line


def test_the_mapping(tmp_path):
    mapping = settings_on(OTLP, tmp_path).mapping
    attributes = {"acme.model": "m", "acme.tokens.prompt": 7, "acme.tokens.out": 2, "acme.rating": 4}
    step = step_of(attributes, "ask twice", mapping=mapping, resource={"cloud.region": "eu"})
    assert (step.kind, step.name, step.input_tokens, step.output_tokens) == ("model", "m", 7, 2)
    assert (step.dimensions, step.scores) == ({"region": "eu"}, {"helpfulness": 4})
    attributes = {"acme.type": "action", "acme.action": "find", "acme.request": "x"}
    step = step_of(attributes, mapping=mapping, events=[("acme.reply", {"body": "[]"})])
    assert (step.kind, step.name, step.arguments.size, step.empty) == ("tool", "find", 1, True)


@pytest.mark.parametrize(("model", "usd"), [("in-house-32b", 0.4), ("llama3.1", 0), ("gpt-4o-2024-08-06", 2)])
def test_the_prices(tmp_path, model, usd):
    step = step_of(CHAT | {"gen_ai.request.model": model, "gen_ai.usage.input_tokens": 10**6})
    assert Prices(settings_on("guides/budgets.md#prices", tmp_path).prices).cost(step) == pytest.approx(usd)
