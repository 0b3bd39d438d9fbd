import subprocess
from pathlib import Path

from spanwatch.testing import Trace
from tests.support.samples import looping
from tests.support.server import SPANWATCH


def test_it_holds_the_most_expensive_run_and_the_part_of_a_long_run_with_its_finding(tmp_path: Path) -> None:
    expensive, long = Trace("costly").answer(input_tokens=900_000).end(), Trace("long")
    for number in range(400):
        long.turn("read", {"page": number}, f"Page {number}")
    for _ in range(12):
        long.turn("search", {"q": "kettle"}, ["order 1"])
    traces = [expensive, long.end(), *(looping().end() for _ in range(60))]
    (tmp_path / "spans.jsonl").write_bytes(b"\n".join(trace.json() for trace in traces))
    command = [*SPANWATCH, "replay", "spans.jsonl", "--html", "report.html"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    runs = (tmp_path / "report.html").read_text().split("<summary><b>")[1:]
    assert len(runs) == 50
    assert any(expensive.trace_id in run for run in runs)
    (shown,) = [run for run in runs if long.trace_id in run]
    assert "Steps 526 to 825 of 825" in shown
    assert 'class="remark kill"' in shown
