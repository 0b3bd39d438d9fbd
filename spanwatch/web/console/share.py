"""One HTML file about a replay. It has no script, and loads nothing."""

import base64
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from markupsafe import Markup

from spanwatch.common.errors import UserError
from spanwatch.control.records import FindingRecord
from spanwatch.detectors.finding import STRENGTH
from spanwatch.detectors.run import Summary
from spanwatch.history.store import records
from spanwatch.history.store.database import Database
from spanwatch.history.store.scratch import scratch
from spanwatch.history.views import costs, health
from spanwatch.history.views.detail import RunDetail, run_detail
from spanwatch.history.views.kills import of_type
from spanwatch.history.views.listing import RunLine, find_runs
from spanwatch.history.views.query import CostQuery, RunQuery, StepQuery, Window
from spanwatch.protocol.step import Step
from spanwatch.recording.recorder import Recorder
from spanwatch.streams.replay import Replay
from spanwatch.transcripts.conversation import converse
from spanwatch.web.console.conversation import render_conversation
from spanwatch.web.console.rendering import STATIC, templates

RUNS_SHOWN = 50
EXPENSIVE_SHOWN = 10
_RUNS_CONSIDERED = 5000


def replay_to_html(
    path: Path, replay: Replay, batches: Iterable[list[Step]], sources: list[Path]
) -> Iterator[FindingRecord | Summary]:
    """What `replay.run` gives. The file is written when that has all been taken."""
    _check_target(path)
    with scratch() as store:
        yield from store.output(replay.run(store.steps(batches)))
        with store.history.read() as db:
            page = _page(db, replay, sources)
    try:
        path.write_text(page, "utf-8")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def _check_target(path: Path) -> None:
    """Refuses, before a long replay, a path that cannot or must not be written."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"cannot write {path}: it must be a file, in a folder that exists and is yours to write")
    if path.is_file():
        with path.open("rb") as existing:
            start = existing.read(200).strip().lower()
        # `--html *.jsonl` would otherwise take the first file of spans for the output.
        if start and not start.startswith((b"<!doctype html", b"<html")):
            raise UserError(f"{path} exists and is not an HTML page, so it is left as it is: give --html another name")


def _page(db: Database, replay: Replay, sources: list[Path]) -> str:
    style = "".join((STATIC / name).read_text("utf-8") for name in ("console.css", "conversation.css"))
    everything, price, recorder = Window(since="all"), replay.context.prices.cost, replay.recorder
    fleet = of_type(FindingRecord, records.load(db, "kind = 'fleet finding' ORDER BY time"))
    plugins = replay.context.run_plugins
    chosen = (run_detail(db, run.trace_id, StepQuery(run=run.run_id), price, plugins) for run in _chosen(db))
    details = list(filter(None, chosen))
    return templates.get_template(
        "share.html"
    ).render(
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        sources=[source.name for source in sources],  # the folders on this machine are nobody else's business
        tables=[costs.breakdown(db, CostQuery(by=by, since="all", limit=25)) for by in costs.groupings(db).by[:20]],
        agents=health.agents(db, everything, {}),
        calls=health.calls(db, everything),
        flagged=health.flagged_runs(db, everything),
        fleet=[found for found in fleet if found.action != "record"][:100],
        details=details,
        conversations=[_conversation(recorder, detail) if recorder else None for detail in details],
    )


def _conversation(recorder: Recorder, detail: RunDetail) -> Markup | None:
    run = detail.run
    if transcript := recorder.transcript(run.trace_id, run.run_id):
        anchor = f"m{run.trace_id}{run.run_id}"
        return render_conversation(converse([transcript]), detail.findings, anchor, "whole")  # no server has the rest
    return None


def _chosen(db: Database) -> list[RunLine]:
    """The most expensive runs, and in the room that is left those with the gravest findings."""
    expensive = find_runs(db, RunQuery(order="most_expensive", limit=RUNS_SHOWN)).runs
    flagged = find_runs(db, RunQuery(only=["flagged"], order="most_expensive", limit=_RUNS_CONSIDERED)).runs
    failed = find_runs(db, RunQuery(only=["failed"], order="most_expensive", limit=RUNS_SHOWN)).runs
    ranked = [*expensive[:EXPENSIVE_SHOWN], *sorted([*flagged, *failed, *expensive], key=_interest, reverse=True)]
    unique = list({(run.trace_id, run.run_id): run for run in ranked}.values())
    return sorted(unique[:RUNS_SHOWN], key=_interest, reverse=True)


def _interest(run: RunLine) -> tuple[int, bool, float]:
    return max((STRENGTH[action] for action in run.findings.values()), default=-1), run.failed, run.cost_usd or 0
