"""Writes recorded runs out, from a server or from files, for `spanwatch export`."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from spanwatch.cli._history import Source, file_source, server_source
from spanwatch.cli._printing import warn
from spanwatch.cli._tables import print_json
from spanwatch.history.store.database import Database
from spanwatch.history.store.recordings import all_recordings
from spanwatch.history.views.detail import RunDetail, run_detail
from spanwatch.history.views.listing import RunLine
from spanwatch.history.views.query import StepQuery, TranscriptQuery
from spanwatch.recording.recorder import Recorder
from spanwatch.recording.transcript import Transcript
from spanwatch.settings import load_settings
from spanwatch.streams.replay import Replay
from spanwatch.transcripts.cases import case_of
from spanwatch.transcripts.conversation import ConversationView, converse
from spanwatch.transcripts.otlp import as_otlp


@contextmanager
def recorded_source(
    files: Sequence[Path] | None, server: str, config: Path | None, load: list[str] | None
) -> Iterator[tuple[Source, Recorder | None]]:
    if not files:
        yield server_source(server), None
        return
    replay = Replay(load_settings(config, load=load))
    replay.keep_content()
    with file_source(files, replay) as ask:
        yield ask, replay.recorder


class RecordedExport:
    """`recorder` has read the files, and is None for a server."""

    def __init__(self, ask: Source, recorder: Recorder | None, runs: Iterable[RunLine], limit: int | None) -> None:
        self._ask = ask
        self._held = cache(recorder.transcript) if recorder else None  # masking is slow, so it is done once
        self._runs = list(islice(self._recorded(runs), limit))
        if not self._runs:
            warn("no such run has a recording; docs/guides/recording.md says which runs are recorded")

    def _recorded(self, runs: Iterable[RunLine]) -> Iterator[RunLine]:
        if held := self._held:
            return (run for run in runs if held(run.trace_id, run.run_id))
        listed = {(one.trace_id, one.run_id) for one in self._ask("/api/recordings", all_recordings).recordings}
        return (run for run in runs if (run.trace_id, run.run_id) in listed)

    def write_cases(self) -> None:
        for run in self._runs:
            _write(case_of(self._conversation(run), self._detail(run)))

    def write_otlp(self) -> None:
        """Oldest first, as detectors that learn must see them."""
        for run in sorted(self._runs, key=lambda run: run.start):
            request = self._otlp(run)
            if request["resourceSpans"]:
                _write(request)
            else:
                warn(f"run {run.trace_id} is left out, because its steps are no longer kept")

    def _conversation(self, run: RunLine) -> ConversationView:
        def view(db: Database, query: TranscriptQuery) -> ConversationView:
            return converse([self._from_files(run)])

        return self._ask(f"/api/runs/{run.trace_id}/transcript", view, TranscriptQuery(run=run.run_id))

    def _otlp(self, run: RunLine) -> dict[str, Any]:
        def view(db: Database, query: TranscriptQuery) -> dict[str, Any]:
            return as_otlp(db, self._from_files(run))

        return self._ask(f"/api/runs/{run.trace_id}/otlp", view, TranscriptQuery(run=run.run_id))

    def _detail(self, run: RunLine) -> RunDetail:
        def view(db: Database, query: StepQuery) -> RunDetail:
            detail = run_detail(db, run.trace_id, query, price=lambda step: None)
            assert detail
            return detail

        return self._ask(f"/api/runs/{run.trace_id}", view, StepQuery(run=run.run_id, limit=1))

    def _from_files(self, run: RunLine) -> Transcript:
        transcript = self._held and self._held(run.trace_id, run.run_id)
        assert transcript
        return transcript


def _write(value: object) -> None:
    """In a file, Chinese stays as it is written."""
    if sys.stdout.isatty():
        print_json(value, indent=False)
    else:
        sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")
