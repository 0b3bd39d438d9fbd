"""The sections that need no server."""

import resource
import subprocess
import sys
import time

from benchmarks import loads
from benchmarks.bench import Bench
from benchmarks.loads import Load
from benchmarks.table import COST, Table, at_most, cost


def replay(bench: Bench) -> None:
    table = _replay_table("Replay of protobuf, with pricing and output")
    _beside_decode(bench, table, bench.lean)
    _beside_decode(bench, table, loads.generated("lean, no content", bench.size(100_000), result=None), 2)
    _beside_decode(bench, table, bench.captures, 2.2)
    _beside_decode(bench, table, loads.generated("results of 1 MB", bench.size(500), open_runs=1, result=10**6))
    for load in bench.real:
        decode, ours = bench.cpu(load, "decode", "replay")
        table.row(load.name, cost(decode)[0], *cost(ours), f"{ours / decode:.2f}", at_most(ours * 1e6, 40, " µs"))


def held_out(bench: Bench) -> None:
    table = _replay_table("Replay of other loads")
    for load in (loads.held_out(bench.size(100_000)), *loads.unusual(bench.size(50_000))):
        _beside_decode(bench, table, load)


def json(bench: Bench) -> None:
    table = Table("Replay of JSON", "Load", "Protobuf, µs", *COST, "Times protobuf", "Target")
    for load in (bench.lean, bench.captures):
        [binary], [text] = bench.cpu(load, "replay"), bench.cpu(load, "replay", as_json=True)
        table.row(load.name, cost(binary)[0], *cost(text), f"{text / binary:.2f}", at_most(text / binary, 3))


def scale(bench: Bench) -> None:
    table = Table("Replay as runs grow", "Load", *COST, "More than the first", "Target")
    [base] = bench.cpu(bench.lean, "replay")
    table.row("10 open runs of 10 steps", *cost(base), "", "")
    many, long = bench.size(100_000), bench.size(10_000)
    for load in (
        loads.generated(f"{many:,} open runs of 10 steps", 10 * many, open_runs=many),
        loads.generated(f"10 open runs of {long:,} steps", 10 * long, steps=long),
    ):
        [ours] = bench.cpu(load, "replay")
        more = 100 * (ours / base - 1)
        table.row(load.name, *cost(ours), f"{more:+.0f}%", at_most(more, 30, "%"))


def backtest(bench: Bench) -> None:
    table = Table("Backtest", "Load", "Replay, µs", *COST, "Times replay")
    for load in (bench.lean, *bench.real):
        plain, ours = bench.cpu(load, "replay", "backtest")
        table.row(load.name, cost(plain)[0], *cost(ours), f"{ours / plain:.2f}")


def startup(bench: Bench) -> None:
    table = Table("Start-up", "Command", "Seconds", "CPU seconds", "Target")
    one_run = bench.files(loads.generated("one run", 10, open_runs=1))[1]
    listing = subprocess.run([*_SPANWATCH, "--help"], capture_output=True, text=True, check=True).stdout
    names = [line.split()[0] for line in listing.partition("Commands:")[2].splitlines() if line[2:3].strip()]
    helps = [["--help"], *([name, "--help"] for name in names[: 1 if bench.quick else None])]
    for arguments in (*helps, ["check"], *([name, str(one_run)] for name in ("replay", "backtest", "doctor"))):
        wall, cpu = min(_whole_process(arguments) for _ in range(bench.repeats))
        shown = " ".join(arguments).replace(str(one_run), "ONE_RUN")
        table.row(f"`{shown}`", f"{wall:.2f}", f"{cpu:.2f}", at_most(wall, 0.3, " s") if "--help" in shown else "")


_SPANWATCH = [sys.executable, "-m", "spanwatch"]


def _whole_process(arguments: list[str]) -> tuple[float, float]:
    start, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([*_SPANWATCH, *arguments], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu


def _replay_table(title: str) -> Table:
    return Table(title, "Load", "Plain decode, µs", *COST, "Times the decode", "Target")


def _beside_decode(bench: Bench, table: Table, load: Load, limit: float | None = None) -> None:
    decode, ours = bench.cpu(load, "decode", "replay")
    target = at_most(ours / decode, limit) if limit else ""
    table.row(load.name, cost(decode)[0], *cost(ours), f"{ours / decode:.2f}", target)
