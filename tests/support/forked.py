"""Starts spanwatch as a fork of a process that has imported it already, which saves a second of CPU each time.

`Popen` and `run` stand in for those of `subprocess` in `Server`. A server that needs a fresh interpreter gets one.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from tests.support.server import SPANWATCH

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    [
        *("spanwatch.cli", "spanwatch.web.server", "spanwatch.streams.embedded.host", "spanwatch.streams.kafka.host"),
        *("grpc", "river.stats", "scipy.special", "genai_prices.data", "tests.support.server"),
        "pytest",  # multiprocessing imports the main module in each child
    ]
)


def _import_path(env: Mapping[str, str]) -> list[Path]:
    return [Path(folder) for folder in env.get("PYTHONPATH", "").split(os.pathsep) if folder]


def _main(arguments: list[str], cwd: Path, env: dict[str, str], streams: list[str]) -> None:
    multiprocessing.current_process().daemon = False  # a server has children of its own
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), number)
    sys.argv[1:], sys.stdin = arguments, os.fdopen(0)
    sys.path[:0] = map(str, [cwd, *_import_path(env)])
    for folder in _import_path(env):
        if (patch := folder / "sitecustomize.py").exists():
            exec(patch.read_text(), {})
    runpy.run_module("spanwatch")


class Fork:
    def __init__(self, arguments: Iterable[object], cwd: Path, env: Mapping[str, str], streams: list[str]) -> None:
        given = list(map(str, arguments)), cwd, dict(env), streams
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
    return Fork(command[len(SPANWATCH) :], cwd, env, [os.devnull, stdout.name, stderr.name])


def run(command: list[Any], env: Mapping[str, str], **_: object) -> subprocess.CompletedProcess[str]:
    return spanwatch(*command[len(SPANWATCH) :], env=env)


def spanwatch(
    *args: object, stdin: str = "", cwd: Path | None = None, env: Mapping[str, str] = os.environ
) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("stdin", "stdout", "stderr")]
        for file, text in zip(files, (stdin, "", ""), strict=True):
            file.write_text(text)
        process = Fork(args, cwd or Path.cwd(), env, list(map(str, files)))
        try:
            code = process.wait(120)
        finally:
            process.kill()
        return subprocess.CompletedProcess(["spanwatch", *args], code, files[1].read_text(), files[2].read_text())
