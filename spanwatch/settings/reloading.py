"""Notices when the settings file has changed, and is whole."""

import logging
import re
from collections import Counter
from pathlib import Path

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
# A file that is cut between two tables is valid TOML, and only time tells it from one whose end was deleted.
SHORTENED_SECONDS = 20
_NAME = re.compile(rb"^[ \t]*(?:(\[[^\n=#,]+\])|([^\n=#\[]+?)[ \t]*=)", re.MULTILINE)  # of a table, or of a key


class SettingsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.contents = self._offered = self._in_force = self._read()
        self._looks_to_go = 0

    def changed(self) -> bool:
        """Call it every LOOK_SECONDS. True once for each change, when the file has stayed the same for long enough."""
        before, self.contents = self.contents, self._read()
        if self.contents == self._offered:
            return False
        if self.contents != before:
            self._looks_to_go = 1
            if self.contents and self._in_force and ends_early(self.contents, self._in_force):
                self._looks_to_go = round(SHORTENED_SECONDS / LOOK_SECONDS)
                log.warning(
                    "%s has lost its end. In case it is still being saved, it waits %d s", self.path, SHORTENED_SECONDS
                )
            return False
        self._looks_to_go -= 1
        if not self._looks_to_go:
            self._offered = self.contents
        return not self._looks_to_go

    def adopted(self) -> None:
        self._in_force = self.contents

    def _read(self) -> bytes | None:
        try:
            return self.path.read_bytes()
        except OSError:
            return None


def ends_early(new: bytes, old: bytes) -> bool:
    """Whether `new` could be the first part of `old`, with or without some edits."""
    new_names, old_names = _names(new), _names(old)
    if not old_names or (new_names and new_names[-1] not in old_names):
        return False
    lost_last = Counter(new_names)[old_names[-1]] < Counter(old_names)[old_names[-1]]
    return lost_last or (old.endswith(b"\n") and not new.endswith(b"\n"))


def _names(toml: bytes) -> list[tuple[bytes, bytes]]:
    """Each table's heading and each key, with the table that it is in."""
    names, table = [], b""
    for heading, key in _NAME.findall(toml):
        table = heading or table
        names.append((table, key))
    return names
