"""Prints the CPU seconds that one file takes, in a fresh process that has warmed up on another.

python -m benchmarks.timed decode|replay WARM_UP FILE
"""

import contextlib
import importlib
import os
import sys
import time
from pathlib import Path

from benchmarks.decode import plain_decode

WITHOUT_VITALS = str(Path(__file__).with_name("without_vitals.toml"))


def decode(path: str) -> None:
    with Path(path).open("rb") as file:
        while header := file.read(4):
            plain_decode(file.read(int.from_bytes(header, "big")))


def command(*arguments: str) -> None:
    """The whole command, as typed, with its output thrown away."""
    from spanwatch.cli import main

    sys.argv = ["spanwatch", *arguments]
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
        try:
            main()
        except SystemExit as end:
            if end.code:
                raise


WORK = {
    "decode": decode,
    "replay": lambda path: command("replay", "--format", "jsonl", path),
    "replay-without-vitals": lambda path: command("replay", "--config", WITHOUT_VITALS, "--format", "jsonl", path),
    "backtest": lambda path: command("backtest", path),
}

if __name__ == "__main__":
    name, warm_up, path = sys.argv[1:]
    importlib.import_module("river.stats")  # it loads with the first cost baseline, which a warm-up may not reach
    WORK[name](warm_up)
    start = time.process_time()
    WORK[name](path)
    print(time.process_time() - start)
