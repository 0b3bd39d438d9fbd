"""The four forms in which `spanwatch export` writes runs out."""

import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

from spanwatch.cli.client import get
from spanwatch.cli.history import Source
from spanwatch.cli.output import print_csv, print_json, warn
from spanwatch.history.store.recordings import all_recordings
from spanwatch.history.views.costs import PREFIX
from spanwatch.history.views.detail import RunDetail, run_detail
from spanwatch.history.views.kills import verdicts
from spanwatch.history.views.listing import RunLine
from spanwatch.history.views.query import StepQuery
from spanwatch.recording.transcript import Transcript
from spanwatch.transcripts.cases import case_of
from spanwatch.transcripts.conversation import ConversationView, converse
from spanwatch.transcripts.otlp import as_otlp


def write_jsonl(source: Source, runs: Iterable[RunLine], limit: int | None) -> None:
    for line in _lines(source, islice(runs, limit)):
        print_json(line, indent=False)


def write_csv(source: Source, runs: Iterable[RunLine], limit: int | None) -> None:
    dimensions, lines = source.dimensions(), _lines(source, islice(runs, limit))
    columns = [name for name in (*RunLine.__struct_fields__, "verdicts") if name != "dimensions"]
    rows = ([*(_flat(line[name]) for name in columns), *map(line["dimensions"].get, dimensions)] for line in lines)
    print_csv([*columns, *(PREFIX + name for name in dimensions)], rows)


def write_cases(source: Source, runs: Iterable[RunLine], limit: int | None) -> None:
    for run, transcript in _recorded(source, runs, limit):
        if source.db and transcript:
            conversation = converse([transcript])
            detail = run_detail(source.db, run.trace_id, StepQuery(run=run.run_id, limit=1), lambda step: None)
        else:
            conversation = get(source.server, f"/api/runs/{run.trace_id}/transcript", ConversationView, run=run.run_id)
            detail = get(source.server, f"/api/runs/{run.trace_id}", RunDetail, run=run.run_id, limit=1)
        assert detail
        _write(case_of(conversation, detail))


def write_otlp(source: Source, runs: Iterable[RunLine], limit: int | None) -> None:
    """Oldest first, as detectors that learn must see them."""
    for run, transcript in sorted(_recorded(source, runs, limit), key=lambda pair: pair[0].start):
        if source.db and transcript:
            request = as_otlp(source.db, transcript)
        else:
            request = get(source.server, f"/api/runs/{run.trace_id}/otlp", dict, run=run.run_id)
        if request["resourceSpans"]:
            _write(request)
        else:
            warn(f"run {run.trace_id} is left out, because its steps are no longer kept")


WRITERS = {"jsonl": write_jsonl, "csv": write_csv, "cases": write_cases, "otlp": write_otlp}


def _lines(source: Source, runs: Iterable[RunLine]) -> Iterator[dict[str, Any]]:
    judged: dict[str, dict[str, str]] = {}
    for verdict in source.ask("/api/verdicts", verdicts).verdicts:
        judged.setdefault(verdict.trace_id, {})[verdict.detector] = "right" if verdict.right else "wrong"
    return (msgspec.structs.asdict(run) | {"verdicts": judged.get(run.trace_id, {})} for run in runs)


def _flat(value: Any) -> Any:
    return " ".join(f"{key}:{each}" for key, each in value.items()) if isinstance(value, dict) else value


def _recorded(source: Source, runs: Iterable[RunLine], limit: int | None) -> list[tuple[RunLine, Transcript | None]]:
    """The runs that have a recording. One from files comes with its transcript, because masking is slow."""
    found: Iterable[tuple[RunLine, Transcript | None]]
    if recorder := source.recorder:
        found = ((run, held) for run in runs if (held := recorder.transcript(run.trace_id, run.run_id)))
    else:
        listed = {(one.trace_id, one.run_id) for one in source.ask("/api/recordings", all_recordings).recordings}
        found = ((run, None) for run in runs if (run.trace_id, run.run_id) in listed)
    if not (chosen := list(islice(found, limit))):
        warn("no such run has a recording; docs/guides/recording.md says which runs are recorded")
    return chosen


def _write(value: object) -> None:
    """In a file, Chinese stays as it is written."""
    if sys.stdout.isatty():
        print_json(value, indent=False)
    else:
        sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")
