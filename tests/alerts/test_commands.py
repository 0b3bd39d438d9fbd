"""The commands that need no server, and the examples in docs/guides/alerts.md."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from spanwatch.alerts.settings import AlertSettings
from spanwatch.cli.options import seconds
from spanwatch.common.errors import UserError
from spanwatch.settings import load_settings
from tests.alerts.bench import SCHEMA, VALIDATOR
from tests.alerts.test_destinations import secret
from tests.docs import ROOT, blocks

PAGE = "docs/guides/alerts.md"


@pytest.fixture
def shell(tmp_path, sink, monkeypatch):
    """Runs a script in a folder that holds all that the page's examples name. Their URLs lead to the sink."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for name in ("TEAM_SLACK_URL", "CHAT_URL", "HEARTBEAT_URL", "PAGERDUTY_KEY", "TRACE_STORE_AUTH"):
        monkeypatch.setenv(name, f"{sink.url}/{name}")
    Path("webhook-secret").write_text(secret(b"d"))
    Path("my_destinations.py").write_text(blocks(PAGE, "python")[0])
    return lambda script: subprocess.run(["sh", "-ec", script], capture_output=True, text=True)


def example(language, words):
    (block,) = (block for block in blocks(PAGE, language) if words in block)
    return block


def test_every_settings_example_is_valid(shell, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    destinations = example("toml", "pagerduty")
    for block in blocks(PAGE, "toml"):
        Path("example.toml").write_text(destinations + block if "routes" in block else block)
        assert load_settings(Path("example.toml")).alerts != AlertSettings()


def test_the_first_example_sends_a_sample(shell, sink):
    script = example("sh", "SPANWATCH_SLACK").replace("https://hooks.slack.com", sink.url)
    assert shell(script.replace("spanwatch serve", "")).stdout.endswith("slack  sent\n")
    assert "Test: loop in sample-agent" in sink.posts[0].json["text"]


def test_the_routing_example_prints_what_it_says(shell, sink):
    Path("spanwatch.toml").write_text(example("toml", "pagerduty") + example("toml", "routes"))
    command, output = example("console", "--dry-run").split("\n", 1)
    assert shell(command.removeprefix("$ ")).stdout == output
    assert sink.posts == []


def test_a_destination_of_ones_own(shell, sink):
    Path("own.toml").write_text(example("toml", "my_destinations"))
    assert shell("spanwatch alerts test --config own.toml dimension.tenant=acme").returncode == 0
    assert sink.posts[0].json["room"] == "agents"
    assert "tenant: acme" in sink.posts[0].json["text"]


def test_the_example_body_and_a_real_sample_fit_the_printed_schema(shell, sink):
    assert json.loads(shell("spanwatch alerts schema").stdout) == SCHEMA
    VALIDATOR.check_schema(SCHEMA)
    VALIDATOR.validate(json.loads((ROOT / "examples/webhook.json").read_text()))
    sink.standing["/bad"] = 500
    result = shell(f"spanwatch alerts test --webhook {sink.url}/good --webhook {sink.url}/bad")
    assert (result.returncode, result.stdout.splitlines()[1:]) == (
        1,
        ["  webhook    sent", "  webhook-2  FAILED: HTTP 500"],
    )
    VALIDATOR.validate(sink.at("/good")[0].json)


def test_the_examples_for_a_running_server(shell, serve, monkeypatch):
    server = serve()
    monkeypatch.setenv("SPANWATCH_URL", server.url)
    result = shell(example("sh", "silence add") + example("sh", "alerts failed"))
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(
        r"(\w+)  agent=shop-agent detector=loop .*rolling back\nEnded \1\.\nQueued again: 0\.\nDismissed: 0\.\n",
        result.stdout,
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("alerts test", "there is no destination"),
        ("alerts test --slack $CHAT_URL --to slak", "did you mean 'slack'?"),
        ("alerts test --slack $CHAT_URL 'action=k*'", "action"),
        ("silence add shop --reason x", "should be LABEL=VALUE"),
        ("alerts test --slack $CHAT_URL agent=a agent=b", "given twice"),
    ],
)
def test_a_mistake_gets_one_line(shell, arguments, words):
    result = shell(f"spanwatch {arguments}")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert words in result.stderr


def test_durations():
    assert [seconds(text) for text in ("90s", "1.5H", " 1h 30min", "2 days", "1w")] == [90, 5400, 5400, 172800, 604800]
    for text in ("", "5", "-1h", "1ms", "1month", "soon"):
        with pytest.raises(UserError, match="not a duration"):
            seconds(text)
