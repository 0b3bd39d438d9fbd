"""What one hook leaves for the next: ids, times, counts and places in transcripts, in a folder for each session."""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from spanwatch.protocol.step import Step

KEPT_SECONDS = 7 * 86400  # a session that crashed leaves its folder behind
_OUTAGE, _REPORTED = "outage", "reported"


class SessionAgent(Struct):
    """The main agent, or a sub-agent, in the course of one run."""

    agent_id: str  # "" for the main agent
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    start: float
    latest: float  # when the last thing that has been reported ended
    offset: int  # how much of its transcript has been reported
    ended: bool = False
    killed: bool = False


def digest(*parts: str) -> str:
    """Sixteen hex digits, which serve as a span's id and as a file's name."""
    return xxh3_64_hexdigest("\0".join(parts).encode(errors="replace"))


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spanwatch"


class Session:
    """Agents work side by side, so each has a file of its own."""

    def __init__(self, session_id: str) -> None:
        self._folder = cache() / "claude-code" / digest(session_id)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def worker(self, agent_id: str) -> SessionAgent | None:
        return _load(self._path(agent_id))

    def workers(self) -> list[SessionAgent]:
        return [worker for path in self._folder.glob("*.json") if (worker := _load(path))]

    def save(self, worker: SessionAgent) -> None:
        draft = self._folder / f"{os.getpid()}.draft"
        draft.write_bytes(msgspec.json.encode(worker))
        draft.replace(self._path(worker.agent_id))

    def forget(self, worker: SessionAgent) -> None:
        self._path(worker.agent_id).unlink(missing_ok=True)

    def _path(self, agent_id: str) -> Path:
        return self._folder / f"{digest(agent_id)}.json"

    def note_reported(self, calls: list[Step]) -> None:
        with (self._folder / _REPORTED).open("ab", buffering=0) as file:  # in one write, as hooks work side by side
            file.write(msgspec.json.Encoder().encode_lines(calls))

    def reported(self) -> list[Step]:
        with suppress(FileNotFoundError, ValueError):
            return msgspec.json.Decoder(Step).decode_lines((self._folder / _REPORTED).read_bytes())
        return []

    def is_first_to_see(self, signal_id: str) -> bool:
        try:
            (self._folder / f"{digest(signal_id)}.seen").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def recorded(self, worker: SessionAgent) -> int:
        """How much of its transcript has been handed to the recorder."""
        with suppress(FileNotFoundError, ValueError):
            return int((self._folder / f"{worker.span_id}.recorded").read_text())
        return 0

    def note_recorded(self, worker: SessionAgent) -> None:
        (self._folder / f"{worker.span_id}.recorded").write_text(str(worker.offset))

    def note_outage(self, rest_seconds: float) -> bool:
        """Returns whether the outage is news. The file's time says when to try again."""
        path, until = self._folder / _OUTAGE, time.time() + rest_seconds
        is_news = not path.exists()
        path.touch()
        os.utime(path, (until, until))
        return is_news

    def resting(self) -> bool:
        try:
            return time.time() < (self._folder / _OUTAGE).stat().st_mtime
        except FileNotFoundError:
            return False

    def end_outage(self) -> None:
        (self._folder / _OUTAGE).unlink(missing_ok=True)

    def remove(self) -> None:
        """Remove this session's folder, and any that were abandoned."""
        import shutil

        for folder in self._folder.parent.iterdir():
            with suppress(FileNotFoundError):
                if folder == self._folder or folder.stat().st_mtime < time.time() - KEPT_SECONDS:
                    shutil.rmtree(folder)


def _load(path: Path) -> SessionAgent | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=SessionAgent)
    except (FileNotFoundError, ValueError):
        return None
