"""Spans wait on disk until the server has them, so that a later hook of any session can send what an outage held up."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

MOST_FILES = 10_000  # one for each turn
FILES_AT_ONCE = 200


class Outbox:
    """Hooks work side by side. Two may send the same file, and the server counts its spans once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def add(self, spans: bytes) -> None:
        draft = self._folder / f"{time.time_ns()}-{os.getpid()}.draft"
        draft.write_bytes(spans)
        draft.replace(draft.with_suffix(".json"))
        _remove(self._waiting()[:-MOST_FILES])

    def empty_into(self, send: Callable[[list[bytes]], None]) -> None:
        waiting = self._waiting()
        for at in range(0, len(waiting), FILES_AT_ONCE):
            paths, contents = waiting[at : at + FILES_AT_ONCE], []
            for path in paths:
                with suppress(FileNotFoundError):
                    contents.append(path.read_bytes())
            send([content for content in contents if content])  # a power cut can leave a file empty
            _remove(paths)

    def _waiting(self) -> list[Path]:
        return sorted(self._folder.glob("*.json"), key=str)


def _remove(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
