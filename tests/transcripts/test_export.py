"""Recorded runs leave as a report, as a regression set and as OTLP."""

import json
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import astuple

from spanwatch.control.records import FindingRecord
from spanwatch.history.store.scratch import scratch
from spanwatch.recording.parts import LONGEST_TEXT
from spanwatch.settings import Settings
from spanwatch.streams.replay import Replay
from spanwatch.transcripts.otlp import as_otlp
from tests.docs import blocks
from tests.recording.making import Chat
from tests.support.forked import spanwatch
from tests.support.samples import DATA
from tests.transcripts.making import RECORDING, invented, looping, readers, send_and_wait

CAPTURES = sorted([*DATA.glob("captures/*.pb.gz"), *DATA.glob("handoffs/*.pb.gz"), *DATA.glob("pydantic_ai/*.gz")])


def replayed(path: Path, export: Path | None = None) -> tuple[list, dict, dict]:
    """Its findings, each run's totals, and each run's texts. Parallel calls may change places."""
    replay = Replay(Settings())
    replay.keep_content()
    with scratch() as store:
        output = list(store.output(replay.run(store.steps(replay.read([path])))))
        findings = [one for one in output if isinstance(one, FindingRecord)]
        runs = {(one.trace_id, one.run_id): one for one in output if not isinstance(one, FindingRecord)}
        recorded = [transcript for run in runs if (transcript := replay.recorder.transcript(*run))]
        if export:
            with store.history.read() as db:
                export.write_text("\n".join(json.dumps(as_otlp(db, transcript)) for transcript in recorded))
    kept = {one.trace_id for one in recorded}
    return (
        sorted((one.id, one.span_id, one.summary) for one in findings if one.scope == "run" and one.trace_id in kept),
        {
            one.trace_id: [round(total or 0, 9) for total in astuple(runs[one.trace_id, one.run_id].totals)]
            for one in recorded
        },
        {one.trace_id: Counter(message.text for message in one.messages) for one in recorded},
    )


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_real_frameworks_runs_come_back_the_same(path: Path, tmp_path: Path) -> None:
    before = replayed(path, tmp_path / "export.jsonl")
    assert before[1]
    assert replayed(tmp_path / "export.jsonl") == before


def test_cutting_makes_no_loop_and_fingerprints_do_not_give_a_mask_away(tmp_path: Path) -> None:
    chat = Chat("Read on", agent="reader")
    for turn in range(8):
        chat.turn("next_page", {"phone": "13800138000"}, "same " * LONGEST_TEXT + "abcdefgh"[turn] * 500)
    (tmp_path / "spans.jsonl").write_bytes(chat.answer("Done").trace.json())
    before = replayed(tmp_path / "spans.jsonl", export := tmp_path / "export.jsonl")
    assert replayed(export)[:2] == before[:2]
    [steps] = Replay(Settings()).read([tmp_path / "spans.jsonl"])
    fingerprints = {str(step.arguments.exact) for step in steps if step.arguments}
    assert len(fingerprints) == 1
    assert [text for text in (*fingerprints, "13800138000") if text in export.read_text()] == []


def test_a_servers_runs_become_cases_and_spans_that_draw_the_same_findings(serve, tmp_path: Path, monkeypatch) -> None:
    server, loop, answer = serve(config=RECORDING), looping("我的水壶在哪里"), invented()
    server.send(Chat("HEALTHY").answer("HEALTHY").trace.protobuf())
    send_and_wait(server, loop, answer)
    found = [one for run in (loop, answer) for one in server.get(f"/api/runs/{run.trace_id}").json()["findings"]]
    [kill] = [one for one in found if one["action"] == "kill"]
    server.post("/api/verdicts", {"finding_id": kill["id"], "right": True, "author": "ann"})

    written = server.cli("export", "--format", "cases").stdout
    cases = {case["agent"]: case for case in map(json.loads, written.splitlines())}
    assert "我的水壶在哪里" in written
    assert len(cases) == len(readers(server)) == 2
    assert cases["support-agent"]["unsupported"] == ["14 March", "RF-20417"]
    assert [message["role"] for message in cases["support-agent"]["input"]] == ["system", "user"]
    assert (cases["shop-agent"]["answer"], len(cases["shop-agent"]["calls"])) == (None, 8)
    assert [one["right"] for one in cases["shop-agent"]["findings"] if one["action"] == "kill"] == [True]

    monkeypatch.chdir(tmp_path)
    Path("cases.jsonl").write_text(written, "utf-8")
    example: dict = {}
    exec(
        blocks("guides/recording.md#from-a-bad-run-to-a-test", "python")[0].replace("from my_agent import answer", ""),
        example,
    )
    example["answer"] = lambda messages: cases["support-agent"]["answer"]
    with pytest.raises(AssertionError):
        example["test_it_no_longer_invents"](cases["support-agent"])

    spans = tmp_path / "runs.otlp.jsonl"
    spans.write_text(server.cli("export", "--format", "otlp").stdout, "utf-8")
    assert "ann@example.com" not in written + spans.read_text("utf-8")
    again = spanwatch("replay", spans, "--config", server.config, "--format", "jsonl").stdout.splitlines()
    same = ("id", "span_id", "action", "summary")
    assert {tuple(map(one.get, same)) for one in map(json.loads, again) if one.get("scope") == "run"} == {
        tuple(map(one.get, same)) for one in found
    }
    tested = spanwatch("backtest", spans)
    assert (tested.returncode, "loop" in tested.stdout) == (0, True)


def test_files_give_content_only_when_asked_and_only_masked(tmp_path: Path) -> None:
    spans, page, config = tmp_path / "spans.jsonl", tmp_path / "page.html", tmp_path / "spanwatch.toml"
    spans.write_bytes(invented("I am ann@example.com, EMP-4471. <script>CANARY</script>").json())
    config.write_text("[recording]\npatterns = ['EMP-\\d+']\n")
    assert spanwatch("replay", spans, "--html", page).returncode == 0
    assert [text for text in ("CANARY", "RF-20417", "Blue kettle", "Be brief") if text in page.read_text("utf-8")] == []
    assert "needs --html" in spanwatch("replay", spans, "--content").stderr

    spanwatch("replay", spans, "--html", page, "--content", "--config", config)
    cases = spanwatch("export", spans, "--format", "cases", "--config", config).stdout
    assert "&lt;script&gt;CANARY" in page.read_text("utf-8")
    for text in (page.read_text("utf-8"), cases):
        assert [found for found in ("RF-20417", "ann@example.com", "EMP-4471") if found in text] == ["RF-20417"]
