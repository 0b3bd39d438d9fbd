"""Real frameworks' spans, and built ones, read as one conversation."""

import json
import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from spanwatch.detectors.run import Summary
from spanwatch.recording.parts import LARGEST_PART, LONGEST_TEXT, decode_part, encode_in_pieces, encode_part
from spanwatch.recording.recorder import RUN_BYTES, Recorder
from spanwatch.recording.transcript import assemble
from spanwatch.settings import Settings
from spanwatch.streams.replay import Replay
from spanwatch.testing import Trace
from tests.recording.making import Chat, flag_for, lines, parts_of, record
from tests.support.samples import DATA

CAPTURES = sorted((DATA / "captures").glob("*.pb.gz"))


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.name)
def test_each_call_of_a_real_framework_shows_once_with_its_result(path: Path) -> None:
    replay, recorder = Replay(Settings()), Recorder()
    replay.intake.tap = recorder.take
    runs = [run for run in replay.run(replay.read([path])) if isinstance(run, Summary)]
    assert runs
    for run in runs:
        transcript = recorder.transcript(run.trace_id, run.run_id)
        messages = [message for message in transcript.messages if not message.earlier] if transcript else []
        results = [message for message in messages if message.role == "result" and message.call is not None]
        # The ledger does not count a call that the framework rejected.
        made = [result for result in results if not (result.text or "").startswith("AI_InvalidToolInputError")]
        assert len(made) == run.totals.tool_calls
        assert all(transcript.messages[result.call].tool == result.tool for result in results)
        said = [(message.role, message.text) for message in messages if message.role in ("system", "user", "model")]
        assert len(said) == len(set(said))


def test_a_conversation_has_each_message_once_and_each_repeat_again() -> None:
    chat = (
        Chat("Where is 订单 7?").turn("find", {"q": "订单"}, []).turn("find", {"q": "订单"}, []).answer("It is lost.")
    )

    assert lines(record(chat.trace)) == [
        ("system", "Be brief."),
        ("user", "Where is 订单 7?"),
        *[("call", '{"q": "订单"}'), ("result", "[]")] * 2,
        ("model", "It is lost."),
    ]


@pytest.mark.parametrize("outputs", [True, False], ids=["outputs", "no outputs"])
@pytest.mark.parametrize("tool_spans", [True, False], ids=["tool spans", "no tool spans"])
@pytest.mark.parametrize("call_id", ["", "call_0", None], ids=["no ids", "one id", "own ids"])
def test_repeats_show_whatever_the_calls_ids(tool_spans: bool, outputs: bool, call_id: str | None) -> None:
    chat = Chat("Go", tool_spans=tool_spans, outputs=outputs, call_id=call_id)
    for _ in range(5):
        chat.turn("find", {"q": 1}, "nothing")

    assert (
        lines(record(chat.answer("No.").trace))[2 : -1 if outputs else None]
        == [("call", '{"q": 1}'), ("result", "nothing")] * 5
    )


@pytest.mark.parametrize("call_id", ["", "call_0", None], ids=["no ids", "one id", "own ids"])
@pytest.mark.parametrize("seed", range(12))
def test_spans_may_come_in_any_order_twice_and_to_different_workers(seed: int, call_id: str | None) -> None:
    chance = random.Random(seed)
    chat = Chat("Write to ann@example.com", tool_spans=seed % 2 == 0, call_id=call_id)
    for number in range(6):
        chat.turn("find", {"page": number // 2}, f"page {number // 2}", words=f"Trying {number}.")
    trace = chat.answer("Done.").trace
    expected = lines(assemble(parts_of(trace)))

    places = [*range(len(trace.spans)), *chance.sample(range(len(trace.spans)), 3)]
    chance.shuffle(places)
    workers = [places[number::3] for number in range(3)]
    assert lines(assemble([part for some in workers for part in parts_of(trace, some)])) == expected


def test_a_text_is_encoded_once_however_many_spans_tell_of_it() -> None:
    chat = Chat("the question")
    for _ in range(20):
        chat.turn("find", {"q": "the query"}, "the result")
    [part] = parts_of(chat.answer("the answer").trace)

    data = encode_part(part)
    assert [data.count(text) for text in (b"the question", b"the query", b"the result", b"the answer")] == [1] * 4
    assert decode_part(data) == part


def test_failures_and_cuts_are_marked() -> None:
    trace = Trace().tool("read", {}, "word " * 100_000).tool("send", {}, attributes={"error.message": "no route"})
    long, failed = [message for message in record(trace).messages if message.role == "result"]

    assert (long.cut, long.failed, len(long.text)) == (True, False, LONGEST_TEXT)
    assert (failed.cut, failed.failed, failed.text, failed.span_id) == (False, True, "no route", trace.spans[1].span_id)


def test_a_long_run_keeps_its_start_and_its_end_and_marks_the_gap() -> None:
    trace = Trace()
    for number in range(1000):
        trace.tool("read", {"page": number}, f"text {number} " * 1000)
    [part] = parts_of(trace)
    told = lines(assemble([part]))

    assert sum(excerpt.size() for excerpt in part.excerpts) <= RUN_BYTES
    assert (told[0], told[-2]) == (("call", '{"page": 0}'), ("call", '{"page": 999}'))
    assert told.count(("gap", None)) == 1
    pieces = list(encode_in_pieces(part))
    assert len(pieces) > 1
    assert max(map(len, pieces)) <= LARGEST_PART
    assert lines(assemble(list(map(decode_part, pieces)))) == told


def test_only_the_flagged_run_of_a_trace_is_given_out() -> None:
    trace, recorder, intake = Trace(), Recorder(), Replay(Settings()).intake
    for run_id in ("a" * 16, "b" * 16):
        trace.tool("find", {}, run_id, attributes={"spanwatch.run.id": run_id})
    intake.tap = recorder.take
    intake.protobuf(trace.protobuf(), None)
    assert recorder.take_due() == []

    recorder.flag(replace(flag_for(trace), run_id="b" * 16))
    assert [due.part.run_id for due in recorder.take_due()] == ["b" * 16]
    assert recorder.take_due() == []


def test_runs_that_have_ended_make_room_before_open_ones() -> None:
    recorder, intake = Recorder(most_bytes=200_000), Replay(Settings()).intake
    intake.tap = recorder.take
    waiting = Trace().tool("ask", {}, "approval")
    intake.protobuf(waiting.protobuf(), None)
    for _ in range(200):
        intake.protobuf(Trace().tool("read", {}, "x" * 5000).end().protobuf(), None)

    assert recorder.size <= 200_000
    assert recorder.transcript(waiting.trace_id)


@pytest.mark.parametrize(
    "change",
    [{"version": 2}, {"run_id": "../../etc/passwd"}, {"trace_id": "x"}, {"excerpts": "the content"}],
    ids=str,
)
def test_a_bad_part_is_refused_without_quoting_it(change: dict[str, object]) -> None:
    [part] = parts_of(Chat("the content").answer("Yes.").trace)
    with pytest.raises(ValueError, match="recording") as refusal:
        decode_part(json.dumps(json.loads(encode_part(part)) | change).encode())
    assert "the content" not in str(refusal.value)
