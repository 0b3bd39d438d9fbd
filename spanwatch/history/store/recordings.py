"""Keeps each recorded run in a file of its own, beside the history file, which only lists them.

So content is in no page that SQLite has moved or freed, and in no copy of the history file.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from spanwatch.control.records import Erasure
from spanwatch.history.settings import HistorySettings
from spanwatch.history.store.database import Database, among
from spanwatch.history.store.rollups import DAY
from spanwatch.history.store.schema import key_of, label, label_of_digest
from spanwatch.recording.parts import RecordingPart, Reel, decode_part, encode_part, judge_reason
from spanwatch.recording.transcript import Transcript, assemble, in_order

# The start has room for all that an agent holds when the run is flagged, which is what led to the finding.
OPENING_BYTES, RUN_BYTES = 3 * 2**20, 4 * 2**20


class RecordingLine(Struct):
    trace_id: str
    run_id: str
    time: float  # when its latest part came
    size: int  # in bytes


class RecordingList(Struct):
    recordings: list[RecordingLine]


def all_recordings(db: Database) -> RecordingList:
    return RecordingList(_lines(db, "1 ORDER BY time DESC"))


def listed(db: Database, trace_id: str, run_id: str) -> RecordingLine | None:
    return next(iter(_lines(db, "trace = ? AND run_id = ?", key_of(trace_id), run_id)), None)


def recorded_since(db: Database, time: float) -> list[RecordingLine]:
    """Those that have grown since then, the latest last."""
    return _lines(db, "time > ? ORDER BY time", time)


def _lines(db: Database, condition: str, *values: object) -> list[RecordingLine]:
    rows = db.execute(f"SELECT trace_id, run_id, time, bytes FROM recordings WHERE {condition}", values)
    return [RecordingLine(*row) for row in rows]


def transcript_of(db: Database, trace_id: str, run_id: str = "") -> Transcript | None:
    """None if the run was not recorded, or its recording has expired or been erased."""
    part = listed(db, trace_id, run_id) and _load(db, key_of(trace_id), run_id)
    return assemble([part]) if part else None


def latest_recorded(db: Database, trace_id: str) -> str:
    """The id of the trace's latest run that has a recording."""
    return next((line.run_id for line in _lines(db, "trace = ? ORDER BY began DESC", key_of(trace_id))), "")


def folder_beside(history: Path) -> Path:
    return history.with_suffix(".recordings")


def began(part: RecordingPart) -> float:
    return min([part.time, *(excerpt.start for excerpt in part.excerpts)])


def write(db: Database, parts: Iterable[RecordingPart]) -> None:
    by_run: defaultdict[tuple[str, str], list[RecordingPart]] = defaultdict(list)
    for part in parts:
        by_run[part.trace_id, part.run_id].append(part)
    for (trace_id, run_id), new in by_run.items():
        trace = key_of(trace_id)
        row = db.execute("SELECT labels FROM recordings WHERE trace = ? AND run_id = ?", (trace, run_id)).fetchone()
        labels = {label(*dimension) for part in new for dimension in part.dimensions.items()}
        labels.update(msgspec.json.decode(row[0]) if row else ())
        whole = _joined([*filter(None, [row and _load(db, trace, run_id)]), *new])
        size = save(path_of(db, trace, run_id), encode_part(whole))
        db.execute(
            "INSERT OR REPLACE INTO recordings VALUES (?, ?, ?, ?, ?, ?, ?)",
            (trace, run_id, trace_id, began(whole), whole.time, size, msgspec.json.encode(sorted(labels)).decode()),
        )


def _joined(parts: list[RecordingPart]) -> RecordingPart:
    first = parts[0]
    latest = max(part.time for part in parts if part.excerpts or part is first)  # the judge does not prolong it
    reel = Reel(OPENING_BYTES, RUN_BYTES, in_order(excerpt for part in parts for excerpt in part.excerpts))
    return RecordingPart(
        first.trace_id, first.run_id, first.agent, reel.excerpts, time=latest, judge_reason=judge_reason(parts)
    )


def covered(db: Database, order: Erasure) -> set[str]:
    """The ids of the traces whose recordings an erasure covers. A recording may outlast its run's summary."""
    named = "SELECT trace_id FROM recordings, json_each(labels) WHERE value = ? AND began <= ?"
    return {trace_id for (trace_id,) in db.execute(named, (label_of_digest(order.digest), order.time))}


def delete(db: Database, traces: Collection[int]) -> None:
    _delete(db, f"trace IN {among(traces)}")


def prune(db: Database, settings: HistorySettings, now: float) -> None:
    _delete(db, "time < ?", now - settings.recordings_days * DAY)
    newest_first = "SELECT time, sum(bytes) OVER (ORDER BY time DESC) AS total FROM recordings"
    _delete(
        db, f"time <= (SELECT max(time) FROM ({newest_first}) WHERE total > ?)", settings.recordings_megabytes * 2**20
    )
    # A crash leaves files that are not listed, and so does a history file that was replaced.
    listed = {_name(*row) for row in db.execute("SELECT trace, run_id FROM recordings")}
    for path in _folder(db).glob("*"):
        if path.name not in listed and path.is_file():
            path.unlink()


def _delete(db: Database, condition: str, *values: float) -> None:
    for row in db.execute(f"SELECT trace, run_id FROM recordings WHERE {condition}", values).fetchall():
        path_of(db, *row).unlink(missing_ok=True)
    db.execute(f"DELETE FROM recordings WHERE {condition}", values)


def _load(db: Database, trace: int, run_id: str) -> RecordingPart | None:
    with suppress(FileNotFoundError, ValueError):  # a damaged recording costs only itself
        return decode_part(path_of(db, trace, run_id).read_bytes())
    return None


def save(path: Path, content: bytes) -> int:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    draft = path.with_name("draft")
    draft.touch(0o600)
    size = draft.write_bytes(content)
    draft.replace(path)
    return size


def path_of(db: Database, trace: int, run_id: str) -> Path:
    return _folder(db) / _name(trace, run_id)


def all_present(db: Database) -> bool:
    sizes = {path.name: path.stat().st_size for path in _folder(db).glob("*")}
    listed = db.execute("SELECT trace, run_id, bytes FROM recordings")
    return all(sizes.get(_name(trace, run_id)) == size for trace, run_id, size in listed)


def _folder(db: Database) -> Path:
    (history,) = db.execute("SELECT file FROM pragma_database_list WHERE name = 'main'").fetchone()
    return folder_beside(Path(history))


def _name(trace: int, run_id: str) -> str:
    return f"{trace:016x}{run_id}.json"
