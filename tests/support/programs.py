"""Outside programs that tests run, and ports to run them on."""

import os
import shutil
import socket
from contextlib import suppress
from itertools import cycle

import pytest

_first = 10_000 + os.getpid() % 100 * 200
_ports = cycle(range(_first, _first + 200))


def require(name: str) -> str:
    """The program's path. Without it the test is skipped, but in CI it fails: a skip there would hide a gap."""
    if path := shutil.which(name):
        return path
    if os.environ.get("CI") == "true":
        pytest.fail(f"{name} is not on PATH, and CI must run every test", pytrace=False)
    pytest.skip(f"{name} is not on PATH")


def free_port() -> int:
    """From below the range that the system hands out, so that it is still free when a server restarts on it."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port
