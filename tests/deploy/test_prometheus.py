"""The metrics, the alert rules and the dashboards, against a real Prometheus."""

import json
import math
import re
import subprocess
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress

import pytest
import yaml

from deploy.grafana import make_dashboards
from spanwatch.testing import Trace
from tests.docs import ROOT
from tests.support.programs import free_port, require
from tests.support.server import SPANWATCH
from tests.support.waiting import until

FOLDER = ROOT / "deploy" / "prometheus"
RULES = yaml.safe_load((FOLDER / "rules.yml").read_text())["groups"][0]["rules"]
PANELS = {
    f"{path.stem}: {panel['id']}, {panel['title']}": panel["targets"][0]["expr"]
    for path in sorted(make_dashboards.FOLDER.iterdir())
    for panel in json.loads(path.read_text())["panels"]
}
MANUAL = (ROOT / "docs" / "reference" / "metrics.md").read_text()


def promtool(*arguments, given=None):
    done = subprocess.run([require("promtool"), *arguments], cwd=FOLDER, input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def names_in(text):
    return {re.sub(r"_bucket$", "", name) for name in re.findall(r"\bspanwatch_[a-z_]+", text)}


@contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_the_rules_pass_their_tests():
    promtool("check", "config", "--syntax-only", "prometheus.yml")
    promtool("check", "rules", "rules.yml")
    promtool("test", "rules", "rules.test.yml")


def test_every_rule_is_tested_and_documented():
    cases = (FOLDER / "rules.test.yml").read_text()
    assert [rule["alert"] for rule in RULES if rule["alert"] not in cases or rule["alert"] not in MANUAL] == []


def test_the_dashboards_are_what_their_script_writes():
    written = {path.stem: path.read_text() for path in make_dashboards.FOLDER.iterdir()}
    assert written == {name: make_dashboards.text(name) for name in make_dashboards.DASHBOARDS}


@pytest.mark.parametrize("host", ["embedded", "kafka"])
def test_a_server_has_valid_metrics_and_all_that_is_used_or_documented(host, serve, receiver, request):
    flags = ["--kafka", request.getfixturevalue("kafka")] if host == "kafka" else []
    server = serve("--webhook", receiver.url, *flags, config="[runs]\ngrace_seconds = 0.1")
    trace = Trace('an "odd"\n\\agent', dimensions={"user": "user-4711"})
    for _ in range(12):
        trace.turn("search", {"query": "kettle"}, ["One kettle is in stock."])
    server.send(trace.answer().end().protobuf())
    receiver.wait(detector="loop")
    until(lambda: server.metric("spanwatch_runs_total"))

    page = server.get("/metrics").body.decode()
    promtool("check", "metrics", given=page)
    assert trace.trace_id not in page and "user-4711" not in page
    declared = set(re.findall(r"^# TYPE (spanwatch_\w+)", page, re.MULTILINE))
    assert names_in(" ".join([*PANELS.values(), *(rule["expr"] for rule in RULES)])) <= declared
    assert names_in(MANUAL) == declared


def test_every_dashboard_query_has_data_from_the_demo(tmp_path):
    prometheus, target, address = require("prometheus"), f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(FOLDER / "rules.yml")]
    config["scrape_configs"][0] |= {"static_configs": [{"targets": [target]}], "authorization": None}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))

    def ask(path, **parameters):
        with urllib.request.urlopen(
            f"http://{address}/{path}?{urllib.parse.urlencode(parameters)}", timeout=60
        ) as page:
            return page.read()

    def ready():
        with suppress(OSError):
            return ask("-/ready")

    def has_data(query):
        query = re.sub(r"\$(agent|instance)", ".*", re.sub(r"\$__(rate_interval|range)", "5m", query))
        series = json.loads(ask("api/v1/query", query=query))["data"]["result"]
        return any(math.isfinite(float(one["value"][1])) for one in series)

    def all_have_data():
        empty.difference_update([title for title in empty if has_data(PANELS[title])])
        return not empty

    empty = set(PANELS)
    flags = f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data", "--log.level=warn"
    with (
        running(prometheus, f"--web.listen-address={address}", *flags),
        running(*SPANWATCH, "demo", "--stay", "--http", target),
    ):
        until(ready)
        with suppress(AssertionError):
            until(all_have_data, 120)
        assert sorted(empty) == []
        rules = json.loads(ask("api/v1/rules"))["data"]["groups"][0]["rules"]
        assert {(rule["health"], rule["state"] == "firing") for rule in rules} == {("ok", False)}
