"""Measures spanwatch beside its baselines, and prints Markdown tables."""

import argparse
import os
import platform
import tempfile
from pathlib import Path

from benchmarks import fleet, kafka_soak, loads, mass_kill, offline, online, vitals
from benchmarks.bench import Bench

SECTIONS = {
    "replay": offline.replay,
    "json": offline.json,
    "scale": offline.scale,
    "vitals": vitals.vitals,
    "otlp": online.otlp,
    "fleet": fleet.fleet,
    "crowd": online.crowd,
    "kafka": online.kafka,
    "soak": kafka_soak.soak,
    "collector": online.collector,
    "agent": online.agent_library,
    "refusals": online.refusal_check,
    "kills": online.kills,
    "mass-kill": mass_kill.mass_kill,
    "backtest": offline.backtest,
    "startup": offline.startup,
}


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].partition(":")[2].strip() if names else platform.machine()
    return (
        f"{processor}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()};"
        f" load average {os.getloadavg()[0]:.1f} at the start."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--quick", action="store_true", help="a hundredth of the work: shows only that it all runs")
    parser.add_argument(
        "--repeats", type=int, default=3, metavar="N", help="tries of each measurement; the best counts"
    )
    parser.add_argument("--runs", type=Path, metavar="FILE", help="real runs with content: an OTLP/JSON request a line")
    parser.add_argument("--captures", type=Path, default=loads.CAPTURES, metavar="DIR", help="where the captures are")
    parser.add_argument("--held-out", action="store_true", help="also run the load that is kept aside from tuning")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the loads' files here, for a profiler")
    options = parser.parse_args()
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"no section {unknown[0]}; there are {', '.join(SECTIONS)}")
    if options.runs and not options.runs.is_file():
        parser.error(f"no file {options.runs}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        bench = Bench(folder, options.quick, 1 if options.quick else options.repeats, options.captures, options.runs)
        for name in options.sections or SECTIONS:
            SECTIONS[name](bench)
        if options.held_out:
            offline.held_out(bench)


if __name__ == "__main__":
    main()
