"""What one hook leaves for the next: ids, times, counts and places in transcripts, in a folder for each session."""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from spanwatch.agent import environment
from spanwatch.content.values import label
from spanwatch.protocol.step import Step

KEPT_SECONDS = 7 * 86400  # a session that crashed leaves its folder behind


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
    recorded: int = 0  # and how much has been handed to the recorder
    ended: bool = False
    killed: bool = False


def digest(*parts: str) -> str:
    """Sixteen hex digits, which serve as a span's id and as a file's name."""
    return xxh3_64_hexdigest("\0".join(parts).encode(errors="replace"))


def labels(session_id: str) -> tuple[str, dict[str, str]]:
    """The agent's name, and the dimensions of the session's runs."""
    return environment.service("claude-code"), environment.dimensions() | {"session": label(session_id)}


def cache(*names: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "spanwatch", *names)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def write_whole(path: Path, value: object) -> None:
    """As JSON. No other hook sees a part of it."""
    draft = path.with_name(f"{os.getpid()}.draft")
    draft.write_bytes(msgspec.json.encode(value))
    draft.replace(path)


class Session:
    """Agents work side by side, so each has a file of its own."""

    def __init__(self, session_id: str) -> None:
        self._folder = cache("claude-code", digest(session_id))
        self.agent, self.dimensions = labels(session_id)
        self.outage = self._folder / "outage"  # there while the server is away. Its time says when to try again

    def worker(self, agent_id: str) -> SessionAgent | None:
        return _load(self._path(agent_id))

    def workers(self) -> list[SessionAgent]:
        return [worker for path in self._folder.glob("*.json") if (worker := _load(path))]

    def save(self, worker: SessionAgent) -> None:
        write_whole(self._path(worker.agent_id), worker)

    def forget(self, worker: SessionAgent) -> None:
        self._path(worker.agent_id).unlink(missing_ok=True)

    def _path(self, agent_id: str) -> Path:
        return self._folder / f"{digest(agent_id)}.json"

    def note_reported(self, calls: list[Step]) -> None:
        with (self._folder / "reported").open("ab", buffering=0) as file:  # in one write, as hooks work side by side
            file.write(msgspec.json.Encoder().encode_lines(calls))

    def reported(self) -> list[Step]:
        with suppress(FileNotFoundError, ValueError):
            return msgspec.json.Decoder(Step).decode_lines((self._folder / "reported").read_bytes())
        return []

    def is_first_to_see(self, signal_id: str) -> bool:
        try:
            (self._folder / f"{digest(signal_id)}.seen").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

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
