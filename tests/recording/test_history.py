from collections.abc import Iterator
from pathlib import Path

import pytest
from msgspec.structs import replace

from spanwatch.control.records import Erasure, digest
from spanwatch.history import History
from spanwatch.history.settings import HistorySettings
from spanwatch.history.store.recordings import RUN_BYTES, all_recordings, recorded_since, transcript_of
from spanwatch.intake.otlp import Intake
from spanwatch.recording.parts import RecordingPart
from spanwatch.recording.transcript import Transcript
from spanwatch.testing import Trace
from tests.recording.making import Chat, lines, parts_of, record
from tests.support.files import files_with

NOW, DAY = 1_800_000_000.0, 86400
ERASURE = Erasure(id="e", dimension="user", digest=digest("user", "ann"), author="dpo", time=NOW + 60)


@pytest.fixture
def history(tmp_path: Path) -> Iterator[History]:
    made = History(tmp_path / "history.db", HistorySettings(recordings_megabytes=8), lambda: NOW)
    yield made
    made.close()


def run_of(user: str, start: float = NOW) -> Trace:
    chat = Chat(f"question of {user}", dimensions={"user": user}, start=start)
    return chat.turn("find", {"q": 1}, f"result of {user}").answer("No.").trace


def arriving(trace: Trace, places: range | None = None, time: float = NOW) -> list[RecordingPart]:
    return [replace(part, time=time) for part in parts_of(trace, places)]


def read(history: History, trace: Trace) -> Transcript | None:
    with history.read() as db:
        return transcript_of(db, trace.trace_id)


def test_parts_that_come_twice_and_out_of_order_read_as_one_run(history: History, tmp_path: Path) -> None:
    trace = run_of("ann")
    for places in (range(2, 4), range(2), range(2)):
        history.record(arriving(trace, places))

    assert lines(read(history, trace)) == lines(record(trace))
    [file] = (tmp_path / "history.recordings").iterdir()
    assert file.read_bytes().count(b"result of ann") == 1
    assert file.stat().st_mode & 0o777 == 0o600
    with history.read() as db:
        assert [(one.trace_id, one.run_id) for one in all_recordings(db).recordings] == [(trace.trace_id, "")]
        assert [(one.trace_id, one.run_id, one.time) for one in recorded_since(db, NOW - 1)] == [
            (trace.trace_id, "", NOW)
        ]
        assert transcript_of(db, trace.trace_id, "../other") is None


@pytest.mark.parametrize("erasure_first", [False, True])
def test_erasure_leaves_no_byte(history: History, tmp_path: Path, erasure_first: bool) -> None:
    ann, bob, later = run_of("ann"), run_of("bob"), run_of("ann", NOW + 100)
    if erasure_first:
        history.write(records=[ERASURE])
    history.record([*arriving(ann), *arriving(bob)])
    assert bool(files_with(tmp_path, "of ann")) != erasure_first

    history.write(records=[ERASURE])
    assert (read(history, ann), files_with(tmp_path, "of ann")) == (None, [])
    assert read(history, bob)
    history.record(arriving(later, time=NOW + 200))
    assert read(history, later)


def test_erasure_finds_a_recording_whose_user_only_other_spans_name(history: History, tmp_path: Path) -> None:
    trace = Trace(start=NOW).tool("find", {}, "result of ann").end(attributes={"user.id": "ann"})
    history.write(Intake().protobuf(trace.protobuf(), NOW).steps)
    history.record(arriving(trace, range(1)))
    assert files_with(tmp_path, "of ann")

    history.write(records=[ERASURE])
    history.record(arriving(trace, range(1)))
    assert files_with(tmp_path, "of ann") == []


def test_recordings_last_seven_days(history: History, tmp_path: Path) -> None:
    trace = run_of("ann")
    history.record(arriving(trace))
    history.prune(NOW + 6.9 * DAY)
    assert read(history, trace)

    history.prune(NOW + 7.1 * DAY)
    assert (read(history, trace), files_with(tmp_path, "of ann")) == (None, [])


@pytest.mark.slow
def test_the_oldest_go_when_there_is_no_room_and_one_run_cannot_take_it_all(history: History, tmp_path: Path) -> None:
    def long_run(pages: int) -> Trace:
        trace = Trace(start=NOW)
        for page in range(pages):
            trace.tool("read", {"page": page}, f"{page} words " * 1500)
        return trace

    traces = [long_run(400) for _ in range(3)]
    for number, trace in enumerate(traces):
        for first in range(0, 400, 100):
            history.record(arriving(trace, range(first, first + 100), NOW + number))
    history.prune(NOW)

    assert [read(history, trace) is not None for trace in traces] == [False, True, True]
    assert max(file.stat().st_size for file in (tmp_path / "history.recordings").iterdir()) <= RUN_BYTES
    told = lines(read(history, traces[2]))
    assert (told[0][1], told[-2][1], told.count(("gap", None))) == ('{"page": 0}', '{"page": 399}', 1)


def test_files_that_history_does_not_list_are_removed(history: History, tmp_path: Path) -> None:
    history.record(arriving(run_of("ann")))
    history.close()
    (tmp_path / "history.db").unlink()

    successor = History(tmp_path / "history.db", HistorySettings())
    successor.prune(NOW)
    successor.close()
    assert files_with(tmp_path, "of ann") == []
