"""Holds the content of runs in bounded memory, and gives it out only for those that are flagged."""

import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

from spanwatch.content.messages.formats import Prompt
from spanwatch.content.messages.message import ChatMessage
from spanwatch.protocol.flag import Flag
from spanwatch.protocol.step import Step
from spanwatch.recording import noting
from spanwatch.recording.masking import Masking, RunMask
from spanwatch.recording.parts import Excerpt, Note, RecordingPart, Reel
from spanwatch.recording.transcript import Transcript, assemble
from spanwatch.spans.reader import SpanContent

log = logging.getLogger("spanwatch")

MOST_BYTES = 32 * 2**20
RUN_BYTES = 2 * 2**20  # a quarter for the run's start, and the rest for its latest turns
OPEN_SECONDS = 3600.0  # how long content is held after a run's latest span
ENDED_SECONDS = 900.0  # and after its root span, in case the server is behind or a score comes late
MOST_FLAGS = 10_000
_MOST_NOTED = 2048
_EMPTY_RUN_BYTES, _NOTED_BYTES = 1500, 100

RunKey = tuple[str, str]  # the ids of the trace and the run


class HeldRun:
    def __init__(self, step: Step) -> None:
        self.key: RunKey = step.trace_id, step.run_id
        self.agent, self.arrival = step.agent, step.arrival
        self.dimensions: dict[str, str] = {}
        self.reel = Reel(RUN_BYTES // 4, RUN_BYTES)  # what has not been given out
        self.noted: dict[int, float] = {}  # for the hash of each latest message, when the first span with it began
        self.mask: RunMask | None = None  # once it is flagged
        self.latest = 0.0
        self.size = 0  # as last counted

    def is_new(self, note: Note, start: float) -> bool:
        """Whether no span that started before had it. Spans may come in any order."""
        key = hash((note.role, note.call_id or note.text, note.place if note.role == "user" else None))
        first = self.noted[key] = min(start, self.noted.pop(key, start))
        if len(self.noted) > _MOST_NOTED:
            del self.noted[next(iter(self.noted))]
        return first == start

    def part(self) -> RecordingPart:
        return RecordingPart(*self.key, self.agent, list(self.reel.excerpts), dict(self.dimensions))


class Unmasked(NamedTuple):
    """A part that is due to leave. Masking may be slow, so it is left to the thread that sends."""

    part: RecordingPart
    mask: RunMask

    def masked(self) -> RecordingPart | None:
        try:
            return self.mask.apply(self.part)
        except Exception as error:  # its words may quote the content
            log.error("a recording is dropped, because masking it failed with %s", type(error).__name__)
            return None


@contextmanager
def _never_raising() -> Iterator[None]:
    """A span that cannot be recorded must still be judged. The error's words may quote it, so they are not logged."""
    try:
        yield
    except Exception as error:
        log.debug("cannot record a span: %s", type(error).__name__)


class Recorder:
    """Any thread may call it. `on_due` is called when `take_due` has something to give."""

    def __init__(
        self,
        masking: Masking | None = None,
        most_bytes: float = MOST_BYTES,
        on_due: Callable[[], None] = lambda: None,
    ) -> None:
        self.masking, self.most_bytes = masking or Masking(), most_bytes  # may be replaced at any time
        self.size = 0
        self._on_due = on_due
        self._open: OrderedDict[RunKey, HeldRun] = OrderedDict()  # the latest last, here and below
        self._ended: OrderedDict[RunKey, HeldRun] = OrderedDict()
        self._flags: OrderedDict[tuple[str, str | None], Flag] = OrderedDict()
        self._due: dict[RunKey, HeldRun] = {}
        self._lock = threading.RLock()

    def take(self, step: Step, content: SpanContent) -> None:
        """Note a span, whose `step` has its ids and times."""
        with _never_raising():
            if step.kind == "model" and (messages := content.messages()):
                self.take_model(step, *messages, error=content.error())
            elif step.kind in ("tool", "retrieval") and (call := content.tool_call()):
                failure = content.error() if step.failed else None
                self.take_tool(step, call.arguments, failure if call.result is None else call.result)
            else:  # a span with no content may still name the run's user, or end the run
                with self._lock:
                    if run := self._held(step.trace_id, step.run_id):
                        self._add(run, step, [])

    def take_model(
        self, step: Step, prompts: Iterable[Prompt], outputs: Iterable[list[ChatMessage]], error: str | None = None
    ) -> None:
        """`prompts` and `outputs` are the forms in which the call has each, the best first."""
        with self._lock:
            run, notes = self._held(step.trace_id, step.run_id) or HeldRun(step), []
            is_new = partial(run.is_new, start=step.start)
            with _never_raising():
                output = noting.output_notes(outputs, step.finish == "tool_calls", is_new)
                # Where spans have no output, a reply is known only from the next prompt, even if it is a repeat.
                notes = [*noting.prompt_notes(prompts, is_new, last_reply=not output), *output]
            self._add(run, step, [*notes, noting.failure_note(error)] if step.failed else notes)

    def take_tool(self, step: Step, arguments: Any, result: Any) -> None:
        notes = noting.tool_notes(step.name, step.call_id, arguments, result, step.failed)
        with self._lock:
            self._add(self._held(step.trace_id, step.run_id) or HeldRun(step), step, notes)

    def flag(self, flag: Flag) -> None:
        with self._lock:
            self._flags.setdefault(flag.key, flag)
            if len(self._flags) > MOST_FLAGS:
                self._flags.popitem(last=False)
            for run in self._all() if flag.run_id is None else filter(None, [self._held(flag.trace_id, flag.run_id)]):
                self._offer(run)

    def take_due(self) -> list[Unmasked]:
        """What flagged runs have gathered since the last call."""
        with self._lock:
            runs, self._due = list(self._due.values()), {}
            due = [Unmasked(run.part(), run.mask) for run in runs if run.mask]
            for run in runs:
                run.reel = Reel(RUN_BYTES // 4, RUN_BYTES)
                self._weigh(run)
            return due

    def transcript(self, trace_id: str, run_id: str = "") -> Transcript | None:
        """A run that is held, masked, whether or not it is flagged. This is for files."""
        with self._lock:
            run = self._held(trace_id, run_id)
            if run is None or not run.reel.excerpts:
                return None
            return assemble([RunMask(self.masking, os.urandom(16).hex()).apply(run.part())])

    def latest_unflagged(self) -> float | None:
        """When the latest span came of a run that may yet be flagged."""
        with self._lock:
            return max((run.latest for run in self._all() if not run.mask), default=None)

    def forget(self, chosen: Callable[[HeldRun], bool]) -> None:
        with self._lock:
            for run in list(filter(chosen, self._all())):
                self._drop(run)

    def expire(self) -> None:
        with self._lock:
            now = time.monotonic()
            for runs, seconds in ((self._ended, ENDED_SECONDS), (self._open, OPEN_SECONDS)):
                while runs and (oldest := next(iter(runs.values()))).latest + seconds < now:
                    self._drop(oldest)

    def _all(self) -> Iterator[HeldRun]:
        """In the order in which they make room."""
        return chain(self._ended.values(), self._open.values())

    def _held(self, trace_id: str, run_id: str) -> HeldRun | None:
        return self._open.get((trace_id, run_id)) or self._ended.get((trace_id, run_id))

    def _add(self, run: HeldRun, step: Step, notes: list[Note]) -> None:
        if notes:
            kind: Literal["model", "tool"] = "model" if step.kind == "model" else "tool"
            origin = step.parent_id, step.source, step.actor
            run.reel.add(
                Excerpt(kind, step.span_id, step.start, step.end, noting.within_room(notes), *origin, step.truncated)
            )
            self._offer(run)
        run.dimensions |= step.dimensions or {}
        run.latest = time.monotonic()
        ends = not step.parent_id or step.span_id == step.run_id
        self._open.pop(run.key, None)
        self._ended.pop(run.key, None)
        (self._ended if ends else self._open)[run.key] = run
        self._weigh(run)
        while self.size > self.most_bytes:
            spare = (one for one in self._all() if one.key not in self._due)
            self._drop(next(spare, None) or next(iter(self._due.values())))

    def _offer(self, run: HeldRun) -> None:
        if run.mask is None and (flag := self._flags.get(run.key) or self._flags.get((run.key[0], None))):
            run.mask = RunMask(self.masking, flag.salt)
        if run.mask and run.reel.excerpts and run.key not in self._due:
            self._due[run.key] = run
            self._on_due()

    def _weigh(self, run: HeldRun) -> None:
        size = _EMPTY_RUN_BYTES + run.reel.size + _NOTED_BYTES * len(run.noted)
        self.size += size - run.size
        run.size = size

    def _drop(self, run: HeldRun) -> None:
        for runs in (self._open, self._ended, self._due):
            runs.pop(run.key, None)
        self.size -= run.size
