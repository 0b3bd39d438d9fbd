"""The default host: one process, with SQLite files."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

from spanwatch.alerts.stage import Alerts
from spanwatch.common import clock
from spanwatch.common.formats import Format
from spanwatch.control.flags import FLAGS
from spanwatch.control.records import AnyRecord, Command, Erasure, Receipt, Signal
from spanwatch.control.signals import SIGNAL
from spanwatch.engine.engine import Engine
from spanwatch.engine.stage import Output
from spanwatch.history import History
from spanwatch.protocol.step import Step
from spanwatch.recording.parts import RecordingPart
from spanwatch.settings import Settings
from spanwatch.streams import metrics
from spanwatch.streams.archive import Archive, SetAside
from spanwatch.streams.checkpoint import CannotSave, Items
from spanwatch.streams.embedded.follower import HistoryFollower
from spanwatch.streams.embedded.journal import Journal, JournalEntry, check_unused
from spanwatch.streams.embedded.progress import Progress
from spanwatch.streams.embedded.state import StateFile
from spanwatch.streams.host import OUTAGE_SECONDS, DeadLetter, Host, Overloaded, Unavailable, Unsaved, own_trouble
from spanwatch.streams.tasks import at_most, race, until
from spanwatch.streams.watchdog import Watchdog

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25  # spans that arrive move the engine's clock too
HURRIED_TICK_SECONDS = 0.02  # while input waits for a checkpoint, or an erasure for the many that a sweep takes
# The journal makes spans durable, so while they keep coming, history and checkpoints can take them in bulk.
REPORT_SECONDS = 5
BACKLOG_SECONDS = 1.5  # between reports, while open runs wait for their turn
CHECKPOINT_SECONDS = 10
CHECKPOINT_SPANS = 4000
REST_PER_CHECKPOINT = 5  # times as long as it took, since long runs are written whole
ALARM_SECONDS = 3  # of refusing spans, before people are told
READER_LAG_SECONDS = 1  # history is brought up to date for a reader, but no more often
READER_PATIENCE_SECONDS = 0.2
SLICE_SECONDS = 0.001  # of encoding runs for a checkpoint, while a kill may be waiting
PATIENCE_SECONDS = 2
SCRUB_SECONDS = 5  # the journal is rewritten this often while an erased run goes on sending spans
STOP_SECONDS = 10

Notices = tuple[list[Command], list[DeadLetter]]
ERASURE: Format[Erasure] = Format("an erasure", Erasure)
NOTICES: Format[Notices] = Format("the standing orders", Notices)


class Embedded(Host):
    def __init__(self, settings: Settings, watchdog: Watchdog) -> None:
        self.engine = Engine(settings, clock.now, checkpoints=True)
        super().__init__(self.engine.context, watchdog)
        self._erasing = False
        self._unsaved_erasures: list[Erasure] = []
        self._scrubbed = (0, 0.0)  # how many erased steps had come when the journal was last scrubbed, and when
        self._output = JournalEntry()  # not yet in the journal
        self._unsaved_spans = 0
        self._spans_came = False  # since the last tick
        self._must_save = False  # at the next tick
        self._saved_at = self._reported_at = self._rested_at = time.monotonic()
        self._listened = 0.0  # when it last looked at its clock
        self._failing_since = 0.0  # while it cannot write
        self._alarmed = False
        self._awaited = (-1, 0.0)  # the position that readers want history to have, and until when they wait for it
        self._wake = asyncio.Event()  # it is time for the next tick

    async def run(self, started: Callable[[], None]) -> None:
        with ExitStack() as files:
            self._open(files)
            self._recover()
            self._listen(clock.now())
            self.started = True
            started()
            try:
                await race(self.alerts.deliver(), self._follower.run(), self._tick(), self._journal.keep_synced())
            finally:
                self.started = False
                # The journal makes up for what cannot be finished now.
                with suppress(TimeoutError):
                    async with asyncio.timeout(STOP_SECONDS):
                        await self._save()
                    if not self.history.problem:
                        async with asyncio.timeout(STOP_SECONDS):
                            await self._follower.catch_up()
                        self._release()

    def _open(self, files: ExitStack) -> None:
        folder = self.settings.server.data_dir
        check_unused(folder)
        used = (folder / "state.db").exists()
        state = self._state = files.enter_context(closing(StateFile(folder)))
        self.alerts = Alerts(self.settings.alerts, self.console_url, erasures=self.context.erasures, orders=self.orders)
        board = Items(self._changes, self._restore)
        flags = Items(self._changed_flags, self._restore_flags)
        erasures = Items(self._changed_erasures, lambda _, value: self.context.erasures.add(ERASURE.unpack(value)))
        own = {"board": board, "flags": flags, "erasures": erasures}
        self._checkpoint = state.checkpoint("engine", {**self.engine.state(), **own}, SLICE_SECONDS)
        self._erasing = bool(self.context.erasures)  # the last process may have ended before it had scrubbed
        alerts = Items(self.alerts.changes, self.alerts.restore)
        self._alerts_checkpoint = state.checkpoint("alerts", {"alerts": alerts})
        if used and not (folder / "journal.db").exists():
            log.error("%s is missing: spans that came after the last checkpoint are lost", folder / "journal.db")
        self._journal = files.enter_context(closing(Journal(folder)))
        self.history = Archive(self.settings, History, self.context.erasures.orders.values())
        files.enter_context(closing(self.history)).open()
        self._follower = HistoryFollower(self._journal, self.history)
        self._progress = Progress(self.engine.runs)
        clock.steady.save()

    def _recover(self) -> None:
        journal, saved = self._journal, self._checkpoint.position
        if saved < journal.saved:
            if saved < 0:
                raise self._state.lost("has lost its checkpoints")
            log.error(
                "%s is older than %s expects: it was restored alone, or its -wal file was lost or damaged. "
                "Check `spanwatch orders`, since later orders and runs may be missing",
                *(self._state.path, journal.path.name),
            )
        journal.position = max(journal.position, saved)
        for _, entry in journal.after(saved):
            self._apply(entry.steps, entry.records)

    async def submit(self, steps: list[Step]) -> None:
        """What cannot be saved is still watched. Its sender is refused, so the journal gets it another time."""
        has_room = not self._crowded()
        if not has_room:
            self._wake.set()
            has_room = await until(lambda: not self._crowded() or self.problem(), PATIENCE_SECONDS)
        self._admit()
        problem = self._disk_problem()
        if has_room and not problem:
            self._journal.add(JournalEntry(steps))
        self._apply(steps, [])
        if problem:
            raise Unsaved(problem)
        if not has_room:
            self.context.limits_hit["pending_spans"] += 1
            raise Overloaded("more spans are waiting for a checkpoint than limits.pending_spans allows")

    def flush(self) -> None:
        self._admit()  # else the files may be closed
        try:
            self._journal.flush()
        except CannotSave as error:
            raise Unsaved(str(error)) from None

    async def send(self, record: AnyRecord) -> None:
        self._admit()
        self._journal.add(JournalEntry(records=[record]))
        self._apply([], [record])
        try:
            self.flush()
        except Unsaved as error:
            raise Unsaved(f"it has taken effect, but a restart would undo that: {error}") from None
        if not (isinstance(record, Receipt) or self._disk_problem()):
            await asyncio.wait([asyncio.ensure_future(self._save())], timeout=5)
            self._awaited = self._journal.position, time.monotonic() + PATIENCE_SECONDS
            self._follower.wake()

    async def record(self, part: RecordingPart) -> None:
        """Straight to history, so that no content is in the journal."""
        self._admit()
        try:
            async with asyncio.timeout(STOP_SECONDS):
                await self.history.record([part])
        except (TimeoutError, SetAside):
            raise Unavailable(self.history.problem or "history cannot be written just now") from None

    async def history_current(self) -> None:
        now = time.monotonic()
        if self.started and self._unsaved_spans and now > self._reported_at + READER_LAG_SECONDS:
            self._report()
            self._awaited = self._journal.position, max(self._awaited[1], now + READER_PATIENCE_SECONDS)
        position, deadline = self._awaited
        await until(lambda: self._follower.position >= position or self.history.problem, deadline - now)

    def _admit(self) -> None:
        if not self.started:
            raise Unavailable(self.problem())

    def _listen(self, now: float) -> None:
        """Tell the engine of any time in which senders were not heard, or were turned away."""
        before, self._listened = self._listened, now
        if was_away := abs(now - before) > OUTAGE_SECONDS:
            self.alerts.excuse(now)
        if was_away or self._failing_since:
            self.engine.excuse(self._failing_since or before, now)

    def _apply(self, steps: list[Step], records: list[AnyRecord]) -> None:
        for record in records:
            self.engine.hear(record)
            self.signals.hear(record)
            if isinstance(record, Erasure):
                self._unsaved_erasures.append(record)
                self.erase()
                self._checkpoint.sweep()
                self._alerts_checkpoint.sweep()
                self._erasing = True
        if steps:
            self._listen(clock.now() if self.started else steps[0].arrival)
            try:
                self.engine.take(steps)
            except Exception as error:
                self.set_aside_fault("journal", str(self._journal.position), error)
            self._unsaved_spans += len(steps)
            self._spans_came = True
            if self._unsaved_spans >= CHECKPOINT_SPANS and time.monotonic() > self._rested_at:
                self._wake.set()
        self._route(self.engine.drain(), records)

    def _route(self, output: Output, given: Sequence[AnyRecord] = ()) -> None:
        if not (given or output.records or output.closed):
            return
        # A replay could not make a signal again once its spans are stale.
        self._must_save |= any(isinstance(record, Signal) for record in output.records)
        self.announce(output)
        self.flags.raise_for(output.records)
        if records := [*given, *output.records]:
            self.alerts.apply(records, clock.now())
        self._output.findings += output.records
        self._output.summaries += output.summaries

    async def _tick(self) -> None:
        """Timers and alerts never wait for the disk."""
        saving = asyncio.create_task(self._save_what_is_due())
        while True:
            self._wake.clear()
            self._advance()
            self._watch_disk()
            if saving.done():
                saving.result()
                # It outlives this task: a checkpoint that has taken its changes must not be abandoned half way.
                saving = asyncio.create_task(self._save_what_is_due())
            if self._report_due():
                self._report()
            self._release()
            hurry = (self._erasing or self._crowded()) and not self._failing_since
            await at_most(HURRIED_TICK_SECONDS if hurry else TICK_SECONDS, self._wake.wait())

    def _advance(self) -> None:
        self._listen(now := clock.now())
        self.engine.advance(now)
        self.expire()
        self._route(self.engine.drain())
        self.alerts.advance(now)
        self._output.findings += self.alerts.drain()

    def _watch_disk(self) -> None:
        if self._journal.problem:
            with suppress(CannotSave):
                self._journal.flush()
        if problem := self._disk_problem():
            if not self._failing_since:
                self._failing_since = clock.now()
                log.error("%s; detection and kills go on, but spans are refused until it can be written", problem)
            if not self._alarmed and clock.now() > self._failing_since + ALARM_SECONDS:
                self._alarm("spanwatch cannot save spans", f"It {problem}. Detection and kills go on.")
            # Better an alert twice after a crash than none now.
            self.alerts.outbox.saving()
            self.alerts.saved()
        elif self._failing_since:
            log.info("the data folder can be written again")
            if self._alarmed:
                self._alarm("spanwatch can save spans again", "Its data folder can be written.")
            self._failing_since = 0.0

    def _alarm(self, title: str, summary: str) -> None:
        advice = "Make room in its data folder. Agents' exporters drop the spans that they cannot deliver in time."
        self._route(Output([own_trouble("disk", title, summary, advice, self._failing_since, self._alarmed)]))
        self._alarmed = not self._alarmed

    async def _save_what_is_due(self) -> None:
        quiet, self._spans_came = not self._spans_came, False
        if self._erasing or self._crowded() or (time.monotonic() > self._rested_at and self._worth_saving(quiet)):
            await self._save()
        elif self.alerts.urgent:
            await self._save_alerts()
        if self.started:
            await self._finish_erasing()

    def _worth_saving(self, quiet: bool) -> bool:
        if self._must_save or time.monotonic() > self._saved_at + CHECKPOINT_SECONDS:
            return True
        unsaved = self._journal.position != self._checkpoint.position or self._output.summaries or self._output.findings
        return self._unsaved_spans >= CHECKPOINT_SPANS or (quiet and bool(unsaved or self._checkpoint.sweeping))

    def _crowded(self) -> bool:
        """Whether input must wait for a checkpoint."""
        return self._unsaved_spans > self.settings.limits.pending_spans or self.engine.needs_saving()

    def _report_due(self) -> bool:
        """Alerts too hear of an agent's spans from reports, and must not take it for silent between two."""
        silences = self.settings.alerts.expected_agents.values()
        usual = BACKLOG_SECONDS if self._progress.waiting else REPORT_SECONDS
        seconds = min([usual, *(silence / 4 for silence in silences)])
        return time.monotonic() > self._reported_at + seconds

    def _report(self) -> None:
        """Hand history the output so far, ahead of the next checkpoint."""
        self._gather(saving=False)
        with suppress(CannotSave):  # the next tick tries again
            self._flush_output()

    def _gather(self, saving: bool) -> None:
        self._route(self.engine.drain())
        self.alerts.heard(self._progress.note(saving), clock.now())
        self._output.summaries += self._progress.take(everything=not self.started)
        self._output.findings += self.alerts.drain()
        self._reported_at = time.monotonic()
        if self._journal.problem and not saving:
            excess = self._output.summaries[: -self.settings.limits.pending_spans]
            del self._output.summaries[: len(excess)]
            self.context.limits_hit["journal_bytes"] += len(excess)
        elif self._output.summaries or self._output.findings:
            self._journal.add(self._output)
            self._output = JournalEntry()

    def _flush_output(self) -> None:
        self._journal.flush()
        self._follower.wake()

    async def _save_alerts(self) -> None:
        await self._alerts_checkpoint.save(lambda: 0)
        self.alerts.saved()

    async def _finish_erasing(self) -> None:
        if self._erasing and not (self._checkpoint.sweeping or self._alerts_checkpoint.sweeping):
            self._erasing, self._must_save = False, True
            self._journal.scrub()
            await self._state.scrub()
        steps, scrubbed = self._scrubbed
        if self.context.erased_steps > steps and time.monotonic() > scrubbed + SCRUB_SECONDS:
            self._scrubbed = self.context.erased_steps, time.monotonic()
            self._must_save = True
            self._journal.scrub()

    async def _save(self) -> None:
        began = time.monotonic()
        await self._checkpoint.save(self._take_output, self._deliver)
        metrics.CHECKPOINTS.observe(seconds := time.monotonic() - began)
        self._rested_at = time.monotonic() + min(REST_PER_CHECKPOINT * seconds, CHECKPOINT_SECONDS)
        self._release()

    def _release(self) -> None:
        journal = self._journal
        journal.release(self._checkpoint.position, self._follower.position)
        metrics.LAG.labels("history").set(journal.position - self._follower.position)
        if dropped := journal.keep_within(self.settings.limits.journal_bytes):
            if not self.context.limits_hit["journal_bytes"]:
                log.error("%s is full, so history loses the oldest of what it has yet to store", journal.path)
            self.context.limits_hit["journal_bytes"] += dropped

    def _take_output(self) -> int:
        position = self._journal.position  # before the output gets its entry
        self._gather(saving=True)
        self._saved_at, self._must_save, self._unsaved_spans = time.monotonic(), False, 0
        return position

    async def _deliver(self) -> None:
        await self._save_alerts()
        self._flush_output()

    def _changes(self) -> dict[str, bytes | None]:
        changes = {key: self.signals.by_id.dump(key) for key in self.signals.by_id.changed()}
        return changes | {"notices": NOTICES.pack((list(self.orders.commands()), list(self.dead_letters)))}

    def _restore(self, key: str, value: bytes) -> None:
        if key == "notices":
            commands, letters = NOTICES.unpack(value)
            self.dead_letters += letters
            for command in sorted(commands, key=lambda command: command.rank):
                self.orders.hear(command)
        else:
            self.signals.hear(SIGNAL.unpack(value))
            self.signals.by_id.touch(key)  # if it has expired meanwhile, it is deleted

    def _changed_erasures(self) -> dict[str, bytes]:
        orders, self._unsaved_erasures = self._unsaved_erasures, []
        return {order.id: ERASURE.pack(order) for order in orders}

    def _changed_flags(self) -> dict[str, bytes | None]:
        return {key: self.flags.by_trace.dump(key) for key in self.flags.by_trace.changed()}

    def _restore_flags(self, key: str, value: bytes) -> None:
        for flag in FLAGS.unpack(value):
            self.flags.hear(flag)
        self.flags.by_trace.touch(key)

    def _keep(self, letter: DeadLetter) -> None:
        self.dead_letters.append(letter)
        self._must_save = True

    def configure(self, settings: Settings) -> None:
        super().configure(settings)
        self.engine.adopt_settings()
        self.alerts.configure(settings.alerts)
        self.history.settings = settings.history

    def problem(self) -> str | None:
        return self._disk_problem() if self.started else "the server is starting or stopping"

    def _disk_problem(self) -> str | None:
        return self._journal.problem or self._checkpoint.problem or self._alerts_checkpoint.problem

    def open_runs(self) -> int:
        return len(self.engine.runs.open)
