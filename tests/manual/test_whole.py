"""The manual as a whole: its links, its generated reference, and what Concepts promises."""

import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

import pytest

from docs.reference import generate
from spanwatch.settings import Settings
from spanwatch.testing import Simulation, Trace
from tests.docs import ROOT, blocks, page_text, sections

FOLDERS = ["benchmarks", "deploy", "docs", "examples", "packages", "spanwatch"]
BUILT = {"node_modules", "dist", "build", "__pycache__"}


def texts() -> Iterator[tuple[Path, str]]:
    paths = [*ROOT.glob("*.md"), *ROOT.glob("tests/data/*/*.md")]
    for top in FOLDERS:
        for folder, inner, names in os.walk(ROOT / top):
            inner[:] = set(inner) - BUILT
            paths += [Path(folder, name) for name in names]
    return ((path, path.read_text("utf-8", errors="ignore")) for path in paths)


def test_every_link_and_every_mention_of_a_page_leads_somewhere():
    links = []
    for path, text in texts():
        links += [(path, ROOT / name, anchor) for name, anchor in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", text)]
        if path.suffix == ".md":
            for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
                links.append((path, path.parent / name if name else path, anchor))
    assert len(links) > 100
    assert [link for link in links if not link[1].exists()] == []
    anchors = {target: sections(target.read_text("utf-8")) for target in {link[1] for link in links if link[2]}}
    assert [(path, target, anchor) for path, target, anchor in links if anchor and anchor not in anchors[target]] == []


def test_the_readme_lists_every_page():
    pages = {str(path.relative_to(ROOT)) for path in (ROOT / "docs").rglob("*.md")}
    assert [page for page in pages if f"({page})" not in page_text("README.md#manual")] == []


@pytest.mark.parametrize("name", generate.PAGES)
def test_the_reference_is_what_the_code_says(name):
    assert page_text(f"reference/{name}") == generate.page(name), "Run `make reference`."


def test_every_setting_has_a_meaning():
    assert re.findall(r"^\| (`\w+`) .*\|  \|$", generate.page("settings.md"), re.MULTILINE) == []


def test_the_chinese_readmes_settings_load():
    settings = Settings.model_validate(tomllib.loads("".join(blocks("README.zh-CN.md", "toml"))))
    assert list(settings.alerts.destinations) == ["feishu", "dingtalk", "wecom"]
    assert settings.prices.models["ep-2026*"][0].currency == "CNY"


@pytest.mark.parametrize(
    ("tool", "result", "repeats"),
    [("search_orders", ["One kettle is in stock."], 15), ("get_order", "A blue kettle", 45), ("move", "ok", 500)],
)
def test_a_loop_is_killed_when_concepts_says(tool, result, repeats):
    simulation, trace = Simulation(None), Trace()
    for _ in range(repeats):
        trace.turn(tool, {"query": "blue kettle"}, result)
    assert "kill" not in [finding.action for finding in simulation.play(trace)]
    assert "kill" in [finding.action for finding in simulation.play(trace.turn(tool, {"query": "blue kettle"}, result))]
    assert re.search(rf"{repeats} (turns|repeats)", page_text("concepts.md#when-a-loop-is-killed"))


def test_the_alert_in_concepts_is_a_real_one(tmp_path):
    trace = Trace("shop-agent", dimensions={"tenant": "acme"})
    for _ in range(20):
        trace.turn("search_orders", {"query": "blue kettle"}, ["One kettle is in stock."])
    (tmp_path / "spans.jsonl").write_bytes(trace.end().json())
    command = [sys.executable, "-m", "spanwatch", "replay", "spans.jsonl", "--messages"]
    messages = subprocess.check_output(command, cwd=tmp_path, text=True).partition("received 2 messages")[2]
    [shown] = blocks("concepts.md", "text")
    assert " ".join(shown.split()) in " ".join(messages.split())
    assert "Update: loop in shop-agent, stopped" in messages
