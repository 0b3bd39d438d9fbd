"""Every way to save spans gives the same steps."""

import gzip
import io
import json
import subprocess
import sys
import tracemalloc

import cramjam
import pytest

from spanwatch.common.errors import UserError
from spanwatch.intake.files import formats
from spanwatch.intake.files.reading import read_files
from spanwatch.intake.otlp import Intake
from tests.spans.otlp import CHAT, START, TOOL, as_json, request, span, steps_of

SPANS = [
    span("chat", CHAT | {"gen_ai.usage.input_tokens": 12, "gen_ai.response.finish_reasons": ["length"]}, number=1),
    span("tool", TOOL | {"gen_ai.tool.name": "süche"}, number=2, error="no luck", parent_span_id=(3).to_bytes(8)),
    span("agent_run", {"session.id": "s"}, number=3),
]
STEPS = steps_of(request(*SPANS))
MESSAGES = [request(one).SerializeToString() for one in SPANS]
DOCUMENTS = [as_json(request(one)) for one in SPANS]
WHOLE = as_json(request(*SPANS))
LINES = [json.dumps(document, ensure_ascii=False) for document in DOCUMENTS]
TEXT = "\n".join(LINES) + "\n"
BACKWARDS = [document["resourceSpans"][0] for document in reversed(DOCUMENTS)]


def framed(records, pack=bytes):
    return b"".join(len(data).to_bytes(4) + data for data in (bytes(pack(record)) for record in records))


def jaeger():
    def tags(values):
        return [{"key": key, "value": value} for key, value in values.items()]

    def one(number, name, values, **more):
        ids = {"traceID": "74" * 16, "spanID": str(number), "processID": "p1", "operationName": name}
        times = {"startTime": START // 1000 + number * 10**6, "duration": 10**6}
        return {**ids, **times, "tags": tags({"otel.scope.name": "tests"} | values), "warnings": None, **more}

    failure = {"gen_ai.tool.name": "süche", "error": True, "otel.status_description": "no luck"}
    spans = [
        one(3, "agent_run", {"session.id": "s"}),
        one(2, "tool", TOOL | failure, references=[{"refType": "CHILD_OF", "traceID": "74" * 16, "spanID": "3"}]),
        one(1, "chat", CHAT | {"gen_ai.usage.input_tokens": 12}, logs=[{"fields": tags(CHOICE)}]),
    ]
    return {"data": [{"spans": spans, "processes": {"p1": {"serviceName": "shop", "tags": []}}}], "errors": None}


CHOICE = {"event": "gen_ai.choice", "finish_reason": "length"}
FORMS = {
    "lines": TEXT,
    "no last line break": TEXT.strip(),
    "blank lines": "\n \n" + TEXT.replace("\n", "\n\n"),
    "windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "joined windows files": "".join(f"\ufeff{line}\r\n" for line in LINES),
    "utf-16": TEXT.encode("utf-16"),
    "with other signals": '{"resourceLogs": []}\n{}\n' + TEXT,
    "request": json.dumps(WHOLE),
    "pretty": "\n" + json.dumps(WHOLE, indent=2),
    "pretty, several": "\n".join(json.dumps(document, indent=2) for document in DOCUMENTS),
    "on one line": "".join(LINES),
    "array": json.dumps(DOCUMENTS),
    "array of lines": "[\n" + ",\n".join(LINES) + "\n]",
    "protobuf": request(*SPANS).SerializeToString(),
    "joined protobuf": b"".join(MESSAGES),
    "collector protobuf": framed(MESSAGES),
    "collector protobuf, zstd": framed(MESSAGES, cramjam.zstd.compress),
    "collector json, zstd": framed(map(str.encode, LINES), cramjam.zstd.compress),
    "zstd": bytes(cramjam.zstd.compress(TEXT.encode())),
    "tempo": json.dumps({"batches": BACKWARDS}).replace("scopeSpans", "instrumentationLibrarySpans"),
    "tempo 2": json.dumps({"trace": {"resourceSpans": BACKWARDS}}),
    "jaeger": json.dumps(jaeger(), indent=1),
    "jaeger 3": json.dumps({"result": WHOLE}),
}


def read(tmp_path, data):
    path = tmp_path / "spans"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    batches = list(read_files([path], Intake()))
    reasons = [batch.reason.removeprefix(str(path)) for batch in batches if batch.rejected]
    return [step for batch in batches for step in batch.steps], reasons


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_forms(tmp_path, form, pack):
    data = FORMS[form]
    assert read(tmp_path, pack(data.encode() if isinstance(data, str) else data)) == (STEPS, [])


def test_protobuf_that_starts_like_json(tmp_path):
    padded = (request(span("x" * size)).SerializeToString() for size in range(100))
    data = next(data for data in padded if data.startswith(b"\n{"))
    assert len(read(tmp_path, data)[0]) == 1


@pytest.mark.parametrize("place", range(4))
def test_a_bad_line_is_named_and_the_rest_counts(tmp_path, place):
    steps, (reason,) = read(tmp_path, "\n".join([*LINES[:place], LINES[0][:50], *LINES[place:]]))
    assert steps == STEPS
    assert reason.startswith(f", line {place + 1}: ")


@pytest.mark.parametrize(
    "data",
    [
        b"".join(MESSAGES)[:-5],
        framed(MESSAGES)[:-5],
        gzip.compress(TEXT.encode(), 0)[:-40],
        FORMS["pretty, several"][:-9],
    ],
)
def test_a_file_that_was_cut_short_keeps_its_start(tmp_path, data):
    steps, reasons = read(tmp_path, data)
    assert steps == STEPS[:2]
    assert reasons


@pytest.mark.parametrize(
    "data",
    [
        "id,name\n1,x\n",
        '[{"name": "x"}]',
        '{"spans": [{}]}',
        '{"data": [{}]}',
        "[" * 10**5,
        b"\x89PNG\0\0",
        b"\x1f\x8b",
    ],
    ids=range(7),
)
def test_other_formats_get_a_message_that_names_ours(tmp_path, data):
    with pytest.raises(UserError, match=r"spans: no spans could be read .*OTLP JSON.*Tempo and Jaeger"):
        read(tmp_path, data)


@pytest.mark.parametrize("pack", [gzip.compress, cramjam.zstd.compress])
def test_a_bomb_is_refused_at_the_limit(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(formats, "MAX_PIECE", 1 << 20)
    with pytest.raises(UserError, match=r"in one piece|too large"):
        read(tmp_path, bytes(pack(b"{" + b" " * (1 << 24))))


def test_an_empty_file_has_no_spans(tmp_path):
    assert read(tmp_path, "") == read(tmp_path, "\r\n") == ([], [])


def test_a_folder_is_read_in_order_and_a_stranger_in_it_is_only_reported(tmp_path):
    (tmp_path / "b").mkdir()
    for name, text in {"a.jsonl": LINES[0], "b/1.JSON": LINES[1], "b/2.json": '{"x": 1}', "c.json": LINES[2]}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "notes.md").write_text("Spans.")
    batches = list(read_files([tmp_path], Intake()))
    assert [step for batch in batches for step in batch.steps] == STEPS
    assert ["2.json" in batch.reason for batch in batches if batch.rejected] == [True]


def test_a_missing_file_is_refused_before_any_work(tmp_path):
    (tmp_path / "a.json").write_text(TEXT)
    with pytest.raises(UserError, match=r"b\.json: No such file"):
        next(read_files([tmp_path / "a.json", tmp_path / "b.json"], Intake()))


def test_standard_input():
    command = [sys.executable, "-m", "spanwatch", "replay", "--format", "jsonl", "-"]
    output = subprocess.check_output(command, input=gzip.compress(TEXT.encode()))
    assert [line["input_tokens"] for line in map(json.loads, output.splitlines()) if line["type"] == "run"] == [12]


def test_long_input_shows_a_bar_on_a_terminal(tmp_path, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("spanwatch.intake.files.reading._LONG_INPUT", 100)
    (tmp_path / "a.json").write_text(TEXT)
    assert len(list(read_files([tmp_path / "a.json"], Intake(), progress=True))) == 3
    assert "100%" in terminal.getvalue()


@pytest.mark.parametrize(
    "encode", [lambda one: json.dumps(as_json(one)).encode() + b"\n", lambda one: one.SerializeToString()]
)
def test_memory_does_not_grow_with_the_file(tmp_path, encode):
    path, intake = tmp_path / "long", Intake()
    path.write_bytes(encode(request(span(attributes={"padding": "x" * 10_000}))) * 2000)
    tracemalloc.start()
    try:
        assert sum(len(batch.steps) for batch in read_files([path], intake)) == 2000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()
