"""The default host: one process, with SQLite files."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from spanwatch.alerts.stage import Alerts
from spanwatch.engine.engine import Engine
from spanwatch.engine.stage import Output
from spanwatch.formats import Format
from spanwatch.records import AnyRecord, Command, Erasure, Receipt, Signal
from spanwatch.settings import Settings
from spanwatch.spans.step import Step
from spanwatch.streams import metrics
from spanwatch.streams.archive import Archive
from spanwatch.streams.checkpoint import Checkpoint, Items
from spanwatch.streams.embedded.journal import Journal, StateFile
from spanwatch.streams.host import DeadLetter, Host, Overloaded, Unavailable
from spanwatch.streams.watchdog import Watchdog

ALERTS_SECONDS = 0.1
CHECKPOINT_SECONDS = 0.1  # often, because a kill waits while the changed runs are encoded
PATIENCE_SECONDS = 2

Notices = tuple[list[Command], list[DeadLetter]]
SIGNAL: Format[Signal] = Format("a signal", Signal)
NOTICES: Format[Notices] = Format("the standing orders", Notices)


class Embedded(Host):
    def __init__(self, settings: Settings, watchdog: Watchdog) -> None:
        self.engine = Engine(settings, time.time, checkpoints=True)
        super().__init__(self.engine.context, watchdog)
        self._notices_changed = False
        self._erasing = False
        self._hurry = asyncio.Event()  # a sender waits for the next checkpoint

    async def run(self, started: Callable[[], None]) -> None:
        with ExitStack() as files:
            self._open(files)
            for steps, records in self._journal.after(self._checkpoint.position):
                self._apply(steps, records)
            self.started = True
            started()
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self.alerts.deliver())
                    tasks.create_task(_every(ALERTS_SECONDS, self._tend_alerts, asyncio.Event()))
                    tasks.create_task(_every(CHECKPOINT_SECONDS, self._tend_engine, self._hurry))
            finally:
                self.started = False
                # The journal makes up for a save that cannot be finished now.
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._save(), 10)

    def _open(self, files: ExitStack) -> None:
        folder = self.settings.server.data_dir
        self._journal = files.enter_context(closing(Journal(folder)))
        state = self._state = files.enter_context(closing(StateFile(folder)))
        self._archive = files.enter_context(closing(Archive(self.settings)))
        self.history = self._archive.history
        self.alerts = Alerts(self.settings.alerts, self.console_url)
        stages = {**self.engine.state(), "board": Items(self._changes, self._restore)}
        self._checkpoint = Checkpoint(stages, state.read("engine"), partial(state.write, "engine"))
        alerts = {"alerts": Items(self.alerts.changes, self.alerts.restore)}
        self._alerts_checkpoint = Checkpoint(alerts, state.read("alerts"), partial(state.write, "alerts"))
        self._alerts_saving = asyncio.Lock()

    async def submit(self, steps: list[Step]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while len(self._archive.steps) > self.settings.limits.pending_spans or self.engine.needs_saving():
            self._admit()
            if time.monotonic() > deadline:
                self.context.limits_hit["pending_spans"] += 1
                raise Overloaded("more spans are waiting to be stored than limits.pending_spans allows")
            self._hurry.set()
            await asyncio.sleep(0.005)
        self._admit()
        self._journal.append(steps, [])
        self._apply(steps, [])

    async def send(self, record: AnyRecord) -> None:
        self._admit()
        self._journal.append([], [record])
        self._apply([], [record])
        if not isinstance(record, Receipt):  # so that the page which is loaded next shows it
            await asyncio.wait([asyncio.ensure_future(self._save())], timeout=5)

    def _admit(self) -> None:
        if problem := self.problem():
            raise Unavailable(problem)

    def _apply(self, steps: list[Step], records: list[AnyRecord]) -> None:
        for record in records:
            self.engine.hear(record)
            self.signals.hear(record)
            if isinstance(record, Command):
                self._notices_changed = True
            elif isinstance(record, Erasure):
                self._checkpoint.sweep()
                self._alerts_checkpoint.sweep()
                self._erasing = True
        if steps:
            try:
                self.engine.take(steps)
            except Exception as error:
                self.set_aside_fault("journal", str(self._journal.position), error)
            self._archive.steps += steps
        self._route(self.engine.drain(), records)

    def _route(self, output: Output, given: Sequence[AnyRecord] = ()) -> None:
        self.announce(output)
        if records := [*given, *output.records]:
            self.alerts.apply(records, time.time())
            self._archive.records += records
        self._archive.summaries += output.summaries

    async def _tend_alerts(self) -> None:
        self.alerts.advance(time.time())
        await self._save_alerts()

    async def _save_alerts(self) -> None:
        async def nothing() -> None:
            pass

        async with self._alerts_saving:
            await self._alerts_checkpoint.save(lambda: 0, lambda: nothing)
            self.alerts.saved()

    async def _tend_engine(self) -> None:
        self.engine.advance(time.time())
        self.expire()
        self._route(self.engine.drain())
        await asyncio.sleep(0.005)  # closing runs and saving them each take a while: let spans in between
        await self._save()
        if self._erasing and not (self._checkpoint.sweeping or self._alerts_checkpoint.sweeping):
            self._erasing = False
            self._journal.scrub()
            await self._state.scrub()

    async def _save(self) -> None:
        with metrics.CHECKPOINTS.time():
            await self._checkpoint.save(lambda: self._journal.position, self._take_output)
        self._journal.release(self._checkpoint.position)

    def _take_output(self) -> Callable[[], Awaitable[None]]:
        self._route(output := self.engine.drain(progress=True))
        self.alerts.heard({summary.agent for summary in output.progress}, time.time())
        self._archive.records += self.alerts.drain()
        write_history = self._archive.take()

        async def deliver() -> None:
            await self._save_alerts()
            await write_history()

        return deliver

    def _changes(self) -> dict[str, bytes | None]:
        signals = self.signals
        changes = {key: SIGNAL.pack(s) if (s := signals.by_id.get(key)) else None for key in signals.touched}
        signals.touched.clear()
        if self._notices_changed:
            self._notices_changed = False
            changes["notices"] = NOTICES.pack((list(self.orders.commands()), list(self.dead_letters)))
        return changes

    def _restore(self, key: str, value: bytes) -> None:
        if key == "notices":
            commands, letters = NOTICES.unpack(value)
            self.dead_letters += letters
            for command in sorted(commands, key=lambda command: command.time):
                self.orders.hear(command)
        else:
            self.signals.hear(SIGNAL.unpack(value))
            self.signals.touched.add(key)  # if it has expired meanwhile, it is deleted

    def _keep(self, letter: DeadLetter) -> None:
        super()._keep(letter)
        self._notices_changed = True

    def configure(self, settings: Settings) -> None:
        self.engine.configure(settings)
        self.alerts.configure(settings.alerts)
        self.history.settings = settings.history

    def problem(self) -> str | None:
        if not self.started:
            return "the server is starting or stopping"
        return self._checkpoint.problem or self._alerts_checkpoint.problem

    def open_runs(self) -> int:
        return self.engine.open_runs


async def _every(seconds: float, work: Callable[[], Awaitable[None]], hurry: asyncio.Event) -> None:
    while True:
        hurry.clear()
        # Shielded: a checkpoint that has taken its changes must not be abandoned half way.
        await asyncio.shield(work())
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await hurry.wait()
