"""Large requests are read in pieces, say what they would say whole, and keep nobody else waiting."""

import asyncio
import json
import random

import pytest
from google.protobuf.json_format import MessageToJson

from spanwatch.intake.otlp import Intake, Undecodable, pieces
from spanwatch.spans.reader import Reader
from spanwatch.streams import turns
from spanwatch.streams.host import Overloaded
from spanwatch.testing import Trace
from spanwatch.web.agents.receiver import ALL_TAKEN, Export, Receiver
from tests.hosts.test_gathering import with_receiver
from tests.support.samples import healthy, looping
from tests.support.waiting import until


def wordy(spans: int, size: int) -> Trace:
    trace = Trace("noisy")
    for number in range(spans):
        trace.tool("read", {"page": number}, f"{number} " + "x" * size)
    return trace


@pytest.mark.parametrize("form", ["protobuf", "json", "snake case", "bare NaN", "before OTLP 1.0"])
@pytest.mark.parametrize("seed", range(2))
def test_the_pieces_say_what_the_whole_does(form, seed, monkeypatch):
    chance, request = random.Random(seed), healthy().request()
    monkeypatch.setattr(pieces, "WHOLE_BYTES", 0)
    monkeypatch.setattr(pieces, "PIECE_BYTES", chance.choice([500, 3000]))
    for number in range(6):
        request.MergeFrom(looping(f"代理 {number}", chance.randrange(6), dimensions={"user": str(number)}).request())
    request.resource_spans[1].ClearField("resource")
    text = MessageToJson(request, preserving_proto_field_name=form == "snake case")
    if form == "bare NaN":
        text = text.replace('"name":', '"unknown": NaN, "name":')
    elif form == "before OTLP 1.0":
        text = text.replace("scopeSpans", "instrumentationLibrarySpans", 1)
    data, read = (
        (request.SerializeToString(), Intake().protobuf) if form == "protobuf" else (text.encode(), Intake().json)
    )
    cut = list(pieces.pieces_of(data, form != "protobuf"))
    assert [step for piece in cut for step in read(piece, 1.0).steps] == read(data, 1.0).steps != []
    assert (len(cut) > 1) == (form in ("protobuf", "json"))


def test_logs_are_cut_too(monkeypatch):
    monkeypatch.setattr(pieces, "WHOLE_BYTES", 0)
    records = [{"body": {"stringValue": str(number) * 40_000}} for number in range(5)]
    data = json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}).encode()
    cut = [
        json.loads(piece)["resourceLogs"][0]["scopeLogs"][0]["logRecords"]
        for piece in pieces.pieces_of(data, True, True)
    ]
    assert cut == [records[:2], records[2:4], records[4:]]


@pytest.mark.parametrize("size", [10, 200_000], ids=["small", "large"])
def test_a_kill_does_not_wait_for_anothers_large_request(tmp_path, monkeypatch, size):
    monkeypatch.setattr(turns, "TURN_SECONDS", 0)
    read, spans_read = Reader.read, []
    monkeypatch.setattr(Reader, "read", lambda *given: spans_read.append(1) or read(*given))

    async def play(receiver: Receiver) -> None:
        trace = looping(turns=20).tool("read", {}, "x" * size)
        noisy = asyncio.create_task(receiver.traces("http", "noisy", wordy(100, 70_000).protobuf(), False))
        while not spans_read:
            await asyncio.sleep(0)
        await receiver.traces("http", "quiet", trace.protobuf(), False)
        assert receiver.host.signals.strongest(trace.trace_id).action == "kill"
        assert len(spans_read) < 50 + len(trace.spans)
        assert await noisy is ALL_TAKEN

    with_receiver(tmp_path, play)


def test_a_stream_of_small_requests_gets_no_further_ahead_than_one_group(tmp_path):
    async def play(receiver: Receiver) -> None:
        body, taken = wordy(1, 10_000).protobuf(), []

        async def flood() -> None:
            for _ in range(500):
                await receiver.take(Export("stream", "noisy", body, False, taken.append, patient=True))

        flooding = asyncio.create_task(flood())
        await asyncio.sleep(0)
        await receiver.traces("http", "quiet", healthy().protobuf(), False)
        assert len(taken) < 50
        await flooding

    with_receiver(tmp_path, play)


def test_a_large_request_that_is_grouped_by_scope_is_watched_in_the_order_of_its_spans(tmp_path):
    trace = Trace("long")
    for number in range(600):
        trace.turn("read", {"page": number}, f"page {number}")
    request = trace.request()
    request.resource_spans[0].scope_spans[0].spans.sort(key=lambda span: span.name)

    async def play(receiver: Receiver) -> None:
        await receiver.traces("http", "", request.SerializeToString(), False)
        assert list(receiver.host.engine.runs.open[trace.trace_id].ledger.links) == [s.span_id for s in trace.spans]
        with pytest.raises(Undecodable):
            await receiver.traces("http", "", wordy(9, 70_000).protobuf() + b"\xff\xff", False)
        assert receiver.host.open_runs() == 1

    with_receiver(tmp_path, play)


def test_large_requests_leave_room_for_small_ones(tmp_path):
    async def play(receiver: Receiver) -> None:
        with receiver.holding() as hold:
            hold(receiver.host.settings.limits.pending_bytes - 100_000)
            with pytest.raises(Overloaded):
                await receiver.traces("http", "noisy", wordy(1, 90_000).protobuf(), False)
            assert await receiver.traces("http", "quiet", healthy().protobuf(), False) is ALL_TAKEN

    with_receiver(tmp_path, play)


def test_huge_spans_are_read_by_another_process_with_the_same_settings_and_it_ends_with_the_server(serve):
    psutil = pytest.importorskip("psutil")
    server = serve(config="[mapping]\ndimensions = { team = 'our.team' }")
    trace = Trace("huge").tool("read", {}, "x " * pieces.HUGE_BYTES, attributes={"our.team": "甲"})
    server.send(trace.protobuf())
    page = until(lambda: (answer := server.get(f"/api/runs/{trace.trace_id}")).status == 200 and answer)
    assert page.json()["run"]["dimensions"] == {"team": "甲"}
    assert server.request("POST", "/v1/traces", b"{" * 3_000_000, {"Content-Type": "application/json"}).status == 400
    children = psutil.Process(server.process.pid).children()
    assert children
    server.kill()
    until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
