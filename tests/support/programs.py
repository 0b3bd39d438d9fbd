"""Outside programs that tests run, and ports to run them on."""

import os
import shutil
import socket

import pytest


def require(name: str) -> str:
    """The program's path. Without it the test is skipped, but in CI it fails: a skip there would hide a gap."""
    if path := shutil.which(name):
        return path
    if os.environ.get("CI") == "true":
        pytest.fail(f"{name} is not on PATH, and CI must run every test", pytrace=False)
    pytest.skip(f"{name} is not on PATH")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port
