"""The benchmarks run, and send what they say. Their figures are not judged here."""

import re
import subprocess
import sys

import pytest

from benchmarks import loads
from benchmarks.bench import Bench
from benchmarks.decode import plain_decode
from benchmarks.table import at_least, at_most
from spanwatch.detectors.run import Summary
from spanwatch.settings import load_settings
from spanwatch.streams.replay import Replay
from tests.docs import ROOT
from tests.support.programs import require


def printed(*arguments):
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True, timeout=900).stdout


def test_lean_spans_have_eight_attributes_and_results_of_the_stated_size():
    requests = loads.generated("lean", 200).requests(50)
    spans = [attributes for request in requests for _, attributes in plain_decode(request.SerializeToString())]
    assert len(spans) == 200
    assert {len(attributes) for attributes in spans} == {8}
    results = [attributes["gen_ai.tool.call.result"] for attributes in spans if "gen_ai.tool.name" in attributes]
    assert len(set(results)) == len(results) == 80
    assert all(95 <= len(result) <= 100 for result in results)


@pytest.mark.parametrize("as_json", [False, True])
def test_replay_reads_all_of_a_load_as_healthy_priced_runs(as_json, tmp_path):
    _, path, spans = Bench(tmp_path).files(loads.generated("lean", 600), as_json)
    replay = Replay(load_settings())
    results = list(replay.run(replay.read([path], pytest.fail)))
    runs = [run for run in results if isinstance(run, Summary)]
    assert (spans, len(runs)) == (600, 60)
    assert all(run.totals.cost_usd for run in runs)
    assert {(run.totals.llm_calls, run.totals.tool_calls) for run in runs} == {(5, 4)}
    assert [found for found in results if not isinstance(found, Summary) and found.action != "record"] == []


def test_repeated_captures_and_other_seeds_never_repeat_a_span():
    load = loads.captures(4000)
    ids = [(span.trace_id, span.span_id) for seed in (0, 1) for _, span in load.spans(seed)]
    assert len(set(ids)) == len(ids) >= 8000


def test_a_target_can_be_missed():
    assert "missed" in at_most(2.01, 2) and "missed" in at_least(9.9, 10)
    assert "missed" not in at_most(2, 2) + at_least(10, 10)


@pytest.mark.parametrize(
    ("section", "programs"),
    [
        ("collector", ["go"]),
        pytest.param("fleet", ["go", "java", "mvn"], marks=pytest.mark.slow),
        *(
            pytest.param(section, [], marks=pytest.mark.slow)
            for section in ("replay", "json", "scale", "vitals", "otlp", "crowd", "agent", "backtest", "startup")
        ),
        *(pytest.param(section, ["java", "mvn"], marks=pytest.mark.slow) for section in ("kafka", "soak", "kills")),
    ],
)
def test_a_section_prints_figures(section, programs):
    for name in programs:
        require(name)
    assert re.search(r"^\|.*\| [\d,]+\.?\d*( \w+)? \|", printed("benchmarks", "--quick", section), re.MULTILINE)


@pytest.mark.slow
def test_the_flood_benchmark_runs():
    flags = "--host", "embedded", "--shape", "small", "--encoding", "json", "--kills", "5", "--bytes", "1000000"
    assert "| embedded | small, json |" in printed("benchmarks.flood", *flags)


@pytest.mark.slow
def test_the_memory_benchmark_runs():
    output = printed("benchmarks.memory", "--open", "100", "--soak", "1000")
    assert "| 100 |" in output and "| 1,000 |" in output
