"""Runs `spanwatch` in a process of its own, forked from one that has done the slow imports already."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from spanwatch.cli import main

STREAMS = ("stdin", "stdout", "stderr")

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([__name__, "pytest", "spanwatch.streams.replay", "river.stats", "scipy.special"])


def spanwatch(*args: object, stdin: str = "", cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    command = ["spanwatch", *map(str, args)]
    with TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in STREAMS]
        files[0].write_text(stdin)
        process = _forks.Process(target=_run, args=(command, files, cwd or Path.cwd(), dict(os.environ)))
        process.start()
        try:
            process.join(120)
            assert process.exitcode is not None, f"{command} did not end"
        finally:
            process.kill()
        return subprocess.CompletedProcess(command, process.exitcode, files[1].read_text(), files[2].read_text())


def _run(command: list[str], files: list[Path], cwd: Path, environment: dict[str, str]) -> None:
    for number, file in enumerate(files):
        os.dup2(os.open(file, os.O_RDWR | os.O_CREAT), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, sys.stdin = command, os.fdopen(0)
    main()
