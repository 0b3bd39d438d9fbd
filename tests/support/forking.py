"""Starts spanwatch as a fork of a process that has imported it already, which saves a second of CPU each time.

It stands in for the two calls of `subprocess` that `Server` makes. What needs a fresh interpreter still gets one.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from tests.support.server import SPANWATCH

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    [
        *("spanwatch.cli", "spanwatch.web.server", "spanwatch.streams.embedded.host", "spanwatch.streams.kafka.host"),
        *("grpc", "river.stats", "genai_prices.data", "tests.support.server"),
        "pytest",  # multiprocessing imports the main module in each child
    ]
)


def _import_path(env: Mapping[str, str]) -> list[Path]:
    return [Path(folder) for folder in env.get("PYTHONPATH", "").split(os.pathsep) if folder]


def _main(arguments: list[str], cwd: Path, env: dict[str, str], stdout: str, stderr: str) -> None:
    multiprocessing.current_process().daemon = False  # a server has children of its own
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    sys.argv[1:] = arguments
    sys.path[:0] = map(str, [cwd, *_import_path(env)])
    for folder in _import_path(env):
        if (patch := folder / "sitecustomize.py").exists():
            exec(patch.read_text(), {})
    runpy.run_module("spanwatch")


class Fork:
    def __init__(self, arguments: list[str], cwd: Path, env: Mapping[str, str], stdout: IO, stderr: IO) -> None:
        given = arguments, cwd, dict(env), stdout.name, stderr.name
        self._process = _forks.Process(target=_main, args=given, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("spanwatch", timeout)
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def Popen(command: list[Any], cwd: Path, env: Mapping[str, str], stdout: IO, stderr: IO) -> Any:
    other_source = any((folder / "spanwatch").is_dir() for folder in _import_path(env))
    if command[: len(SPANWATCH)] != SPANWATCH or other_source or env.get("LD_PRELOAD"):
        return subprocess.Popen(command, cwd=cwd, env=env, stdout=stdout, stderr=stderr)
    return Fork(list(map(str, command[len(SPANWATCH) :])), cwd, env, stdout, stderr)


def run(command: list[Any], env: Mapping[str, str], timeout: float, **_: bool) -> subprocess.CompletedProcess[str]:
    """It captures the output, as text."""
    with tempfile.NamedTemporaryFile("w+") as stdout, tempfile.NamedTemporaryFile("w+") as stderr:
        process = Popen(command, Path.cwd(), env, stdout, stderr)
        try:
            code = process.wait(timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(command, code, Path(stdout.name).read_text(), Path(stderr.name).read_text())
