"""Searches what servers have stored."""

from contextlib import suppress
from pathlib import Path


def files_with(folder: Path, text: str) -> list[str]:
    """The names of the files. A server that is running may delete one while it is being searched."""
    found = []
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):
            found += [path.name] if text.encode() in path.read_bytes() else []
    return found
