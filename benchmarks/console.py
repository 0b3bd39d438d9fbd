"""How long each page takes with a million stored runs, and what reading pages costs intake.

python -m benchmarks.console [--runs N] [--days N] [--keep DIR]
"""

import argparse
import itertools
import random
import statistics
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

from benchmarks import loads
from benchmarks.table import Table, at_least, at_most
from spanwatch.control.records import AnyRecord, FindingRecord, Incident, Receipt, Signal
from spanwatch.detectors.run import Call, Summary
from spanwatch.engine.ledger.tally import total
from spanwatch.history import History
from spanwatch.history.settings import HistorySettings
from spanwatch.protocol.step import Step
from tests.support.server import Server

AGENTS, TENANTS = 20, 500
BATCH = 2000
TRIES = 5


def make_run(rng: random.Random, number: int, runs: int, end: float) -> Summary:
    """Seven calls. There are a tenth as many users as runs, a session has three runs, and one run in 100 is killed."""
    agent, user = rng.randrange(AGENTS), rng.randrange(runs // 10 + 1)
    calls, now = [], end - 30
    for turn in range(7):
        start, now = now, now + rng.lognormvariate(0, 0.5)
        if turn % 2:
            calls.append(Call("tool", f"tool-{agent + rng.randrange(5)}", start, now, failed=int(rng.random() < 0.03)))
        else:
            tokens = rng.randrange(500, 9000)
            usage = (tokens, tokens // 3, tokens // 20, tokens * 2.5e-6)
            calls.append(Call("model", f"model-{agent % 4}", start, now, *usage, first_token_seconds=(now - start) / 4))
    dimensions = {
        "session": f"s-{number // 3}",
        "user": f"u-{user}",
        "tenant": f"t-{user % TENANTS}",
        "prompt_version": f"v{10 * number // runs}",
        "region": "eu",
        "plan": "free" if user % 10 else "1001",
    }
    killed = number % 100 == 0
    return Summary(
        *(rng.randbytes(16).hex(), "", f"agent-{agent}", "run", "finished", 1, end - 30, now, end),
        *(rng.random() < 0.03, total(calls), dimensions, {"loop": "kill"} if killed else {}, killed, calls),
    )


def records_of(run: Summary) -> list[AnyRecord]:
    id, when = run.trace_id, run.last_arrival
    about = {"agent": run.agent, "detector": "loop", "action": "kill", "time": when}
    return [
        FindingRecord(id=id, scope="run", trace_id=id, span_id=None, summary="It loops.", **about),
        Signal(id=id, trace_id=id, run_id="", reason="It loops.", expires=when + 3600, **about),
        Receipt(signal_id=id, trace_id=id, status="stopped", time=when),
        Incident(
            **{"id": f"i{id}", "subject": "", "status": "resolved", "severity": "critical", "summary": "It loops."},
            **{"count": 1, "opened": when, "trace_ids": [id], **about},
        ),
    ]


def fill(path: Path, runs: int, days: float) -> None:
    """As a server would have: in order of time, pruning as it goes. The last tenth of the runs come with steps."""
    rng, start, spent = random.Random(1), time.time() - days * 86400, 0.0
    now = start
    with closing(History(path, HistorySettings(), lambda: now)) as history:
        for first in range(0, runs, BATCH):
            numbers = range(first, min(first + BATCH, runs))
            batch = [make_run(rng, number, runs, start + days * 86400 * number / runs) for number in numbers]
            steps = [
                Step(run.trace_id, f"{at:016x}", "", run.agent, call.kind, call.name, call.start, call.end, call.end)
                for run in (batch if first >= runs * 0.9 else ())
                for at, call in enumerate(run.calls)
            ]
            records = [record for run in batch if run.killed for record in records_of(run)]
            now, before = batch[-1].last_arrival, time.process_time()
            history.write(steps, batch, records)
            history.prune(now)
            spent += time.process_time() - before
    print(
        f"Stored {runs:,} runs in {path.stat().st_size / 2**20:,.0f} MB, at {spent / runs * 1e6:.0f} µs of CPU a run."
    )


def cpu_seconds(server: Server) -> float:
    return server.metric("process_cpu_seconds_total")


def addresses(server: Server) -> list[str]:
    run = server.get("/api/runs?only=killed&limit=1").json()["runs"][0]["trace_id"]
    groupings = ("agent", "model", "tool", "step", "prompt_version", "tenant", "user", "session")
    return [
        *("/", "/?since=all", "/runs", f"/runs/{run}", "/sessions?id=s-5", "/incidents", f"/incidents/i{run}"),
        *("/silences", "/review", "/audit", "/budgets"),
        *(f"/{page}?since={since}" for page in ("agents", "tools") for since in ("24h", "all")),
        *(f"/costs?by={by}&since={since}" for by in groupings for since in ("24h", "all")),
        *(f"/costs/changes?by={by}&since={since}" for by in groupings for since in ("today", "30d")),
    ]


def searches(server: Server) -> list[str]:
    """Each of these pages also counts its runs.

    Every run is in the region "eu". Nine in ten are on the plan "free", and the rest on "1001", as some ids begin.
    """
    trace_id = server.get("/api/runs?order=longest&limit=1").json()["runs"][0]["trace_id"]
    middle = server.get("/api/runs?began_until=14d&limit=1").json()["next"] or 1
    texts = (trace_id, trace_id[:8], trace_id[0], "u-7", "tenant=t-7", "s-5", "v3", "free", "1001", "nobody")
    filters = (
        *("", "q=u-7", "q=eu", "agent=agent-3", "only=failed&agent=agent-3", "tool=tool-7", "without=user"),
        *("began_since=1h", "began_since=27d&began_until=1d", "q=free&began_since=27d&began_until=1d"),
        *(
            "q=1001&agent=agent-3",
            "where=plan=free&where=region=eu",
            "where=region=eu&model=model-1&only=closed&since=27d",
        ),
    )
    return [
        *(f"/runs?q={text}" for text in texts),
        *(
            f"/runs?order={order}&{each}"
            for each in filters
            for order in ("oldest", "most_expensive", "longest", "most_steps")
        ),
        *(f"/runs?order=most_expensive&{page}" for page in ("last=true", f"before={middle}", f"q=eu&after={middle}")),
        "/runs?limit=1000",
    ]


def time_pages(server: Server, pages: list[str]) -> None:
    table = Table(f"Pages, median of {TRIES}", "Page", "ms", "ms of CPU", "Target")
    for page in pages:
        took, before = [], cpu_seconds(server)
        for _ in range(TRIES):
            time.sleep(0.2)
            start = time.perf_counter()
            assert server.get(page).status == 200, page
            took.append(1000 * (time.perf_counter() - start))
        median, cpu = statistics.median(took), 1000 * (cpu_seconds(server) - before) / TRIES
        table.row(page[:72], f"{median:.0f}", f"{cpu:.0f}", at_most(median, 300))


def intake_while_reading(server: Server, pages: list[str], spans: int) -> None:
    """One client sends as fast as it can. In every other round, another asks for page after page with no pause."""
    load, wanted = loads.generated("lean", spans), itertools.cycle(pages)
    seconds, cpu, read = [0.0, 0.0], [0.0, 0.0], []

    def keep_reading(done: threading.Event) -> None:
        while not done.is_set():
            read.append(server.get(next(wanted)).status)

    rounds = [0, 1, 1, 0, 1, 0, 0, 1]  # so that a steady drift falls on both alike
    for seed, reading in enumerate(rounds):
        bodies = [request.SerializeToString() for request in load.requests(512, int(time.time()) + seed)]
        done = threading.Event()
        reader = threading.Thread(target=keep_reading if reading else lambda _: None, args=(done,))
        start, before = time.perf_counter(), cpu_seconds(server)
        reader.start()
        for body in bodies:
            while server.request("POST", "/v1/traces", body, {"Content-Type": "application/x-protobuf"}).status == 503:
                time.sleep(0.02)
        seconds[reading] += time.perf_counter() - start
        cpu[reading] += cpu_seconds(server) - before
        done.set()
        reader.join()
        time.sleep(7)  # the last runs close, and are written
    assert set(read) == {200}
    table = Table(f"Intake while {len(read)} pages were read", "Spans", "Alone", "While reading", "Kept", "Target")
    for name, (alone, beside) in (("a second", seconds), ("a CPU-second", cpu)):
        rates = (f"{spans * len(rounds) / 2 / each:,.0f}" for each in (alone, beside))
        table.row(name, *rates, f"{alone / beside:.0%}", at_least(100 * alone / beside, 90, "%"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.console", description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--days", type=float, default=28, help="that the runs are spread over")
    parser.add_argument("--spans", type=int, default=200_000, help="in each round of intake; 0 leaves intake out")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="fill the history here, or use the one that is here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        server = Server((options.keep or Path(scratch)).resolve())
        if not (server.data_dir / "history.db").exists():
            fill(server.data_dir / "history.db", options.runs, options.days)
        try:
            pages = addresses(server.start())
            time_pages(server, [*pages, *searches(server)])
            if options.spans:
                intake_while_reading(server, pages, options.spans)
        finally:
            server.stop()


if __name__ == "__main__":
    main()
