"""What `spanwatch replay` prints for a person."""

from typer.testing import CliRunner

from spanwatch.cli.replay import app
from spanwatch.testing import Trace


def test_a_resolved_finding_stands_apart_from_its_detector(tmp_path):
    runs = (Trace("shop", start=1_800_000_000 + 60 * number).model(input_tokens=100).end() for number in range(200))
    (tmp_path / "spans.jsonl").write_bytes(b"\n".join(run.json() for run in runs))
    assert "RESOLVED cost_spike" in CliRunner().invoke(app, [str(tmp_path / "spans.jsonl")]).stdout
