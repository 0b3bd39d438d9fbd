"""Imports what a user names as MODULE:CLASS: a detector or a destination."""

import pkgutil
import sys
from pathlib import Path


def import_plugin(path: str) -> object:
    """The module may be in the working directory, and may be given as a file. Raises ValueError."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    module, _, name = path.rpartition(":")
    try:
        return pkgutil.resolve_name(f"{module.removeprefix('./').removesuffix('.py').replace('/', '.')}:{name}")
    except Exception as error:
        raise ValueError(f"cannot load {path}: {type(error).__name__}: {error}") from None
