"""What the sections of one benchmark run share: its sizes, its loads, and their files."""

import functools
import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import loads
from benchmarks.loads import Load

ROOT = Path(__file__).parents[1]
BATCH = 512


@dataclass(frozen=True)
class Bench:
    folder: Path
    quick: bool = False
    repeats: int = 3
    capture_folder: Path = loads.CAPTURES
    real_runs: Path | None = None

    def size(self, full: int) -> int:
        return max(1, full // 100) if self.quick else full

    @functools.cached_property
    def lean(self) -> Load:
        return loads.generated("lean", self.size(100_000))

    @functools.cached_property
    def captures(self) -> Load:
        return loads.captures(self.size(20_000), self.capture_folder)

    @functools.cached_property
    def real(self) -> list[Load]:
        return [loads.recorded("real runs", [self.real_runs])] if self.real_runs else []

    def files(self, load: Load, as_json: bool = False) -> tuple[Path, Path, int]:
        """A file to warm up on, the load's own file, and the number of spans in that."""
        return _files(self.folder, load, as_json)

    def cpu(self, load: Load, *works: str, as_json: bool = False) -> list[float]:
        """The CPU seconds a span of each work in `timed`. They take turns, and each one's best counts."""
        warm_up, path, spans = self.files(load, as_json)

        def once(work: str) -> float:
            command = [sys.executable, "-m", "benchmarks.timed", work, warm_up, path]
            return float(subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=ROOT).stdout) / spans

        rounds = [[once(work) for work in works] for _ in range(self.repeats)]
        return [min(times) for times in zip(*rounds, strict=True)]


@functools.cache
def _files(folder: Path, load: Load, as_json: bool) -> tuple[Path, Path, int]:
    name = re.sub(r"\W+", "-", load.name.replace(",", "")).strip("-") + (".jsonl" if as_json else ".pb")
    warm_up, path = folder / f"warm-up-{name}", folder / name
    spans = _write(path, load.requests(BATCH), as_json)
    _write(warm_up, load.requests(BATCH, seed=0, limit=min(2000, 1 + spans // 4)), as_json)
    return warm_up, path, spans


def _write(path: Path, requests: Iterable[loads.Request], as_json: bool) -> int:
    """As the Collector's file exporter does: a JSON request a line, or each protobuf request after its length."""
    spans = 0
    with path.open("wb") as file:
        for request in requests:
            if as_json:
                file.write(loads.as_json(request) + b"\n")
            else:
                file.write(request.ByteSize().to_bytes(4) + request.SerializeToString())
            spans += sum(1 for _ in loads.spans_in(request))
    return spans
