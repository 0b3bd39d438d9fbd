"""The run stage: folds steps into their runs, and calls the run detectors at once."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from math import inf

from spanwatch.control.orders import covers
from spanwatch.detectors.plugin import Plugin
from spanwatch.engine.closed import Closed
from spanwatch.engine.context import Context, Hooks
from spanwatch.engine.findings import RunFindings
from spanwatch.engine.ledger.ledger import CALL_KINDS, WINDOW, Ledger
from spanwatch.engine.run import Observe, RunState
from spanwatch.engine.timers import Timers
from spanwatch.records import AnyRecord, Command
from spanwatch.spans.step import Step

REAL_KINDS = frozenset({"model", "tool", "agent"})
AFTER_ANY_CALL = 1e11
UNSAVED_RUNS = 5000  # bounds the memory of a checkpoint, and how long it holds up a kill
UNPACKED_SPANS = 300_000  # past these, an open run waits for its next step as its checkpoint's bytes


class Runs:
    def __init__(self, context: Context, observe: Observe, records: list[AnyRecord], share: float = 1.0) -> None:
        """`share` is this stage's part of the limits, where a process has a stage for each partition."""
        self.context = context
        self.open: OrderedDict[str, RunState] = OrderedDict()
        self.touched: dict[str, RunState | None] = {}  # since the host last looked
        self.closed = Closed(self.touched)
        self.timers: Timers[str] = Timers()
        self._observe = observe
        self._findings = RunFindings(context, records)
        self._share = share
        self._unpacked = 0

    def add(self, steps: Iterable[Step], advance: Callable[[float], None] | None = None) -> None:
        """With `advance`, it is called whenever a step's arrival passes a deadline."""
        context, open_runs, timers, touched = self.context, self.open, self.timers, self.touched
        price, step_subjects = context.prices.cost, context.step_subjects
        orders = context.gate.kills if context.gate else None
        for step in steps:
            now = step.arrival
            if now >= timers.due and advance:
                advance(now)
            key = step.trace_id + step.run_id
            run = open_runs.get(key) or self._open(key, step)
            if run is None:
                continue
            if run.packed:
                run.unpack()
            ledger, span_id, kind = run.ledger, step.span_id, step.kind
            if span_id in ledger.links or (ledger.earlier and self._refuses(run, span_id)):
                context.duplicates += 1
                continue
            touched[key] = run
            run.spans += 1
            run.span_id = span_id
            if now > run.last_arrival:
                run.last_arrival = run.now = now
            if step.end > run.end:
                run.end = step.end
            if step.dimensions and step.dimensions != run.dimensions:
                run.add_dimensions(step.dimensions, not step.parent_id or span_id == step.run_id)
            if step.allowance:
                run.allowance = step.allowance
            if step.dropped_attributes:
                run.dropped_attributes += step.dropped_attributes
            if run.named_at is None or step.start < run.named_at:
                self._begin(run, step)
            if not run.real and kind in REAL_KINDS:
                run.real = True
            if kind in CALL_KINDS:
                first_account = ledger.add_call(step, price)
                if run.kill and first_account:
                    self._findings.call_after_kill(run, run.kill, step)
            else:
                first_account = True
                ledger.add_other(step, price)
            if not step.parent_id or span_id == step.run_id:
                self._root(run, step)
            if len(ledger.links) >= 2 * WINDOW:
                ledger.trim()
            detectors = run.detectors
            if detectors is None:
                continue
            on_step = context.on_step if step.scores or run.allowance else context.on_plain_step
            for plugin, name, hook in on_step[kind] if first_account else context.on_update[kind]:
                try:
                    finding = hook(detectors[name], run, step)
                except BaseException as error:
                    plugin.raised(error)
                    continue
                if finding is not None:
                    self._findings.report(run, plugin, finding)
            if first_account and step_subjects[kind]:
                self._tell_fleets(run, step_subjects[kind], "on_step", step, (run, step))
            if not run.slot:
                self._arm(run)
            if orders:
                self._obey(run)

    def _open(self, key: str, step: Step) -> RunState | None:
        context = self.context
        if key in self.closed.gone:
            context.limits_hit["closed_spans"] += 1
            return None
        run = self.closed.runs.get(key)
        if run is None:
            arrival = step.arrival
            began = arrival - (step.end - step.start)
            run = RunState(step.trace_id, step.run_id, step.agent, step.start, step.end, arrival, arrival, began)
            run.key, run.context, run.observe, run.now = key, context, self._observe, arrival
            run.ledger = Ledger()
            run.totals = run.ledger.totals
        elif step.span_id in run.ledger.links or step.span_id in (run.ledger.earlier or ()):
            context.duplicates += 1
            return None
        else:
            self.closed.take(key)
            run.status, run.slot = "open", 0
            run.totals = run.ledger.reopen()
        if len(self.open) >= context.settings.limits.open_runs * self._share:
            context.limits_hit["open_runs"] += 1
            self._close(next(iter(self.open.values())))
        self.open[key] = run
        if run.detectors is None and step.kind == "other":
            self._schedule(run)
        return run

    def _refuses(self, run: RunState, span_id: str) -> bool:
        if run.spans >= self.context.settings.limits.spans_per_run:
            self.context.limits_hit["spans_per_run"] += 1
            return True
        return span_id in (run.ledger.earlier or ())

    def _begin(self, run: RunState, step: Step) -> None:
        """The earliest call names the run, whichever arrives first: the spans around it may be a gateway's."""
        if step.start < run.start:
            run.start = step.start
        if step.kind != "other":
            rank = step.start if step.kind in CALL_KINDS else step.start + AFTER_ANY_CALL
            if run.named_at is None or rank < run.named_at:
                run.agent, run.named_at = step.agent, rank
            if run.detectors is None:
                run.detectors = {plugin.key: plugin.new() for plugin in self.context.run_plugins}
                self.timers.cancel(run.key, run.slot)
                run.slot = 0

    def _root(self, run: RunState, step: Step) -> None:
        if run.root_end is None or step.end >= run.root_end:
            run.root_end, run.name, run.failed = step.end, step.name, step.failed
        if run.slot:
            self._schedule(run)

    def _tell_fleets(self, run: RunState, subjects: Hooks, hook: str, value: object, given: tuple[object, ...]) -> None:
        for plugin, name, subject_of in subjects:
            try:
                subject = subject_of(*given)
                if subject is not None:
                    self._observe(name, run.agent if plugin.cls.per_agent else "", subject, hook, value, run)
            except BaseException as error:
                plugin.raised(error)

    def _call(self, run: RunState, hooks: Hooks) -> None:
        assert run.detectors is not None
        for plugin, name, hook in hooks:
            try:
                finding = hook(run.detectors[name], run)
            except BaseException as error:
                plugin.raised(error)
                continue
            if finding is not None:
                self._findings.report(run, plugin, finding)

    def _arm(self, run: RunState) -> None:
        run.wake = {}
        for plugin, name, _ in self.context.on_timer:
            self._ask_timer(run, run.wake, plugin, name)
        self._schedule(run)

    def _ask_timer(self, run: RunState, wake: dict[str, float], plugin: Plugin, name: str) -> None:
        assert run.detectors is not None
        try:
            seconds = self.context.timer[name](run.detectors[name], run)
            if seconds is not None and seconds < inf:
                wake[name] = run.now + max(seconds, 0.25)
        except BaseException as error:
            plugin.raised(error)

    def _deadline(self, run: RunState) -> float:
        waits = self.context.settings.runs
        return run.last_arrival + (waits.grace_seconds if run.rooted else waits.idle_seconds)

    def _schedule(self, run: RunState) -> None:
        """Steps move a run's deadline but not its timer, which looks again when it fires."""
        if run.slot:
            self.timers.cancel(run.key, run.slot)
        when = self._deadline(run)
        run.slot = self.timers.set(run.key, min(when, *run.wake.values()) if run.wake else when)

    def advance(self, now: float) -> None:
        for key, when in self.timers.fire(now):
            run = self.open.get(key)
            if run is None:
                continue
            run.now, run.span_id, run.slot = when, None, 0
            if run.wake and min(run.wake.values()) <= when:
                self._wake(run, run.wake)
            if self._deadline(run) <= when:
                self._close(run)
            else:
                self._schedule(run)

    def _wake(self, run: RunState, wake: dict[str, float]) -> None:
        self.touched[run.key] = run
        run.unpack()
        due = {name for name, time in wake.items() if time <= run.now}
        for name in due:
            del wake[name]
        for timer in self.context.on_timer:
            if timer[1] in due:
                self._call(run, [timer])
                self._ask_timer(run, wake, timer[0], timer[1])

    def _close(self, run: RunState) -> None:
        context, key = self.context, run.key
        del self.open[key]
        run.unpack()
        self._unpacked -= run.counted
        run.counted = 0
        if run.slot:
            self.timers.cancel(key, run.slot)
        run.status = "finished" if run.rooted else "idle"
        run.span_id = run.wake = None
        if run.detectors is None:
            self.touched[key] = None  # nothing but links: ordinary traffic, and no run
            return
        run.totals = run.ledger.close()
        self._call(run, context.on_close)
        if run.real and not run.learned:
            run.learned = True
            if context.run_subjects:
                self._tell_fleets(run, context.run_subjects, "on_close", run.summary(with_calls=False), (run,))
            if context.fused:
                self._findings.tell_fuse(run, killed=False)
        self.touched[key] = run
        self.closed.keep(run, context.settings.limits.closed_spans * self._share)

    def finish(self) -> None:
        """The input has ended."""
        for run in list(self.open.values()):
            self._close(run)

    def order(self, command: Command) -> None:
        """Act on an operator's kill, which the gate already has. For a trace, only its own stage is asked."""
        runs = [run for run in self.open.values() if run.detectors is not None and covers(command, run)]
        for run in runs:
            run.span_id = None
            self._obey(run)
        if command.trace_id and not runs:
            self._findings.obey(command, None)

    def _obey(self, run: RunState) -> None:
        gate = self.context.gate
        if gate and not run.kill and (order := gate.kill_order(run, run.began)) and (order.trace_id or not run.rooted):
            self.touched[run.key] = run
            self._findings.obey(order, run)

    def adopt_settings(self) -> None:
        for run in (*self.open.values(), *self.closed.runs.values()):
            if not run.packed and (before := run.detectors) is not None:
                run.detectors = {
                    plugin.key: plugin.adopt(before.get(plugin.key)) for plugin in self.context.run_plugins
                }
                if run.status == "open":
                    self._arm(run)

    def needs_saving(self) -> bool:
        """Whether input should wait for a checkpoint."""
        return len(self.touched) > UNSAVED_RUNS * self._share

    def changed(self) -> list[str]:
        keys = list(self.touched)
        self.touched.clear()
        return keys

    def keys(self) -> list[str]:
        return [*self.closed.gone, *self.closed.runs, *self.open]

    def dump(self, key: str) -> bytes | None:
        if run := self.open.get(key):
            return run.dump(pack=self._crowds(run))
        if run := self.closed.runs.get(key):
            return run.dump(pack=False)
        return b"" if key in self.closed.gone else None

    def _crowds(self, run: RunState) -> bool:
        """Whether there is no room to keep this run unpacked."""
        self._unpacked -= run.counted
        fits = not run.packed and self._unpacked + run.weight() <= UNPACKED_SPANS * self._share
        run.counted = run.weight() if fits else 0
        self._unpacked += run.counted
        return not fits

    def restore(self, key: str, value: bytes) -> None:
        if not value:
            self.closed.gone[key] = None
            return
        run = RunState.restore(value, self.context, self._observe)
        if run.status == "open":
            self.open[key] = run
            self._schedule(run)
            if self._crowds(run):
                run.dump(pack=True)
        else:
            self.closed.keep(run, self.context.settings.limits.closed_spans * self._share)
