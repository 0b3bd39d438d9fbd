"""The examples in the pages on built-in and custom detectors."""

import json
import runpy
import subprocess
import sys

import pytest

from spanwatch.testing import Simulation, Trace
from tests.docs import ROOT, blocks


def test_the_tests_in_the_guide_pass():
    page = {"__name__": "guide"}
    exec("\n".join(blocks("guides/custom-detectors.md", "python")), page)
    tests = [test for name, test in page.items() if name.startswith("test_")]
    assert len(tests) >= 5
    for test in tests:
        test()


def test_the_detector_in_the_guide_loads_with_its_settings(tmp_path):
    (tmp_path / "my_detectors.py").write_text(blocks("guides/custom-detectors.md", "python")[0])
    (tmp_path / "spanwatch.toml").write_text(blocks("guides/custom-detectors.md", "toml")[0])
    trace = Trace()
    for order in range(4):
        trace.turn("refund", {"order": order}, f"refunded {order}")
    (tmp_path / "spans.jsonl").write_bytes(trace.end().json())
    command = ["replay", "spans.jsonl", "--config", "spanwatch.toml", "--format", "jsonl"]
    output = subprocess.check_output([sys.executable, "-m", "spanwatch", *command], cwd=tmp_path)
    findings = [line for line in map(json.loads, output.splitlines()) if line["type"] == "finding"]
    assert [(line["detector"], line["summary"]) for line in findings] == [("refund_spree", "4 refunds in one run")]


@pytest.mark.parametrize("config", blocks("guides/detectors.md", "toml") + blocks("guides/budgets.md", "toml"))
def test_the_settings_load_and_spare_an_ordinary_run(config):
    assert Simulation(config=config).play(Trace().turn("search", {"q": "a"}, ["found"]).answer().end()) == []


def test_a_wrong_finding_is_not_made_again():
    SlowCall = runpy.run_path(str(ROOT / "examples/detectors/slow_call.py"))["SlowCall"]
    simulation = Simulation(SlowCall)
    [finding] = simulation.play(Trace().tool("backup", seconds=90))
    simulation.review(finding, right=False)
    assert simulation.play(Trace().tool("backup", seconds=90)) == []
    simulation.review(finding, right=True)
    assert simulation.play(Trace().tool("backup", seconds=90))
