"""The examples in docs/detectors.md and docs/custom-detectors.md."""

import json
import subprocess
import sys

import pytest

from spanwatch.detectors.builtin import BUILT_IN
from spanwatch.detectors.loading import find_class
from spanwatch.detectors.plugin import annotations
from spanwatch.testing import Simulation, Trace
from tests.docs import ROOT, blocks


def test_the_tests_in_the_guide_pass():
    page = {"__name__": "guide"}
    exec("\n".join(blocks("custom-detectors.md", "python")), page)
    tests = [test for name, test in page.items() if name.startswith("test_")]
    assert len(tests) >= 5
    for test in tests:
        test()


def test_the_detector_in_the_guide_loads_with_its_settings(tmp_path):
    (tmp_path / "my_detectors.py").write_text(blocks("custom-detectors.md", "python")[0])
    (tmp_path / "spanwatch.toml").write_text(blocks("custom-detectors.md", "toml")[0])
    trace = Trace()
    for order in range(4):
        trace.turn("refund", {"order": order}, f"refunded {order}")
    (tmp_path / "spans.jsonl").write_bytes(trace.end().json())
    command = ["replay", "spans.jsonl", "--config", "spanwatch.toml", "--format", "jsonl"]
    output = subprocess.check_output([sys.executable, "-m", "spanwatch", *command], cwd=tmp_path)
    findings = [line for line in map(json.loads, output.splitlines()) if line["type"] == "finding"]
    assert [(line["detector"], line["summary"]) for line in findings] == [("refund_spree", "4 refunds in one run")]


@pytest.mark.parametrize("config", blocks("detectors.md", "toml"))
def test_the_settings_load_and_spare_an_ordinary_run(config):
    assert Simulation(config=config).play(Trace().turn("search", {"q": "a"}, ["found"]).answer().end()) == []


@pytest.mark.parametrize("path", [path for path in BUILT_IN if not path.endswith((":Loop", ":Vitals"))])
def test_every_setting_is_described(path):
    detector = find_class(path)
    section = (ROOT / "docs/detectors.md").read_text().split(f"\n## {detector.name}\n")[1].split("\n## ")[0]
    for cls in detector, *getattr(detector, "companions", ()):
        for name in annotations(cls).keys() - cls.state_fields.keys():
            assert f"`{name}`" in section
