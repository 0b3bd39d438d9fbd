"""The run stage: folds steps into their runs, and calls the run detectors at once."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from spanwatch.control.records import AnyRecord, Erasure
from spanwatch.engine.context import Context
from spanwatch.engine.detection import Detection
from spanwatch.engine.erasing import Erasing
from spanwatch.engine.findings import RunFindings
from spanwatch.engine.hearing import Hearing, record_refusal
from spanwatch.engine.kept import KeptRuns
from spanwatch.engine.ledger.ledger import WINDOW, Ledger
from spanwatch.engine.ledger.merge import CALL_KINDS
from spanwatch.engine.logs import LogJoiner
from spanwatch.engine.observation import Observation, Observe, Origin
from spanwatch.engine.outages import Outages
from spanwatch.engine.packing import Packing
from spanwatch.engine.preludes import Preludes
from spanwatch.engine.run import RunState
from spanwatch.engine.signalling import Signalling
from spanwatch.engine.stage import ClosedRun, Output, Stage, State
from spanwatch.engine.timers import Timers
from spanwatch.protocol.stamps import LOG_SOURCE
from spanwatch.protocol.step import Step

UNSAVED_RUNS = 5000  # bounds the memory of a checkpoint, and how long it holds up a kill
RETIMED_AT_ONCE = 1000  # runs, after the settings have changed
ROUNDING_SECONDS = 0.001


class Runs(Stage[Step]):
    def __init__(
        self,
        context: Context,
        share: float = 1.0,
        *,
        output: Output | None = None,
        observe: Observe | None = None,
        with_calls: bool = True,
    ) -> None:
        """`share` is this stage's part of the limits, where a process has a stage for each partition.

        `observe` joins it to a fleet stage in the same process. Without it, observations are output.
        """
        self.context, self._share, self._with_calls = context, share, with_calls
        self.outages = Outages()
        kept = self._kept = KeptRuns(self.outages, self._let_go)
        self.open, self.closed, self._touched = kept.open, kept.closed, kept.touched
        self._preludes = Preludes(self.outages)
        self._packing = Packing(share)
        self._logs = LogJoiner(self._unpacked_runs, self._take_messages, self._log_deadline, context.limits_hit, share)
        self._timers: Timers[str] = Timers()
        self._untimed: list[str] = []  # the runs whose timers were set under other settings
        self._output = output or Output()
        self._observe = observe or self._send_observation
        self._signalling = Signalling(context.safeguards, self._output, share) if context.safeguards else None
        self._detection = Detection(context, RunFindings(self._output, self._signalling))
        self._hearing = Hearing(kept, self._output, self._signalling) if self._signalling else None
        self._erasing = Erasing(context, kept)
        self.adopt_settings()

    @property
    def due(self) -> float:
        """Until then, and until more steps come, `advance` has nothing to do."""
        timed = self._timers, self.closed, self._preludes, self._logs.waiting
        return 0.0 if self._untimed else min(each.due for each in timed)

    def take(self, batch: Iterable[Step], advance: Callable[[float], None] | None = None) -> None:
        """With `advance`, it is called whenever a step's arrival passes a deadline."""
        context, orders, in_use = self.context, self.context.orders, self._packing.in_use
        if context.live:  # only a server has outages, erasures and logs
            batch = list(batch)
            self.outages.note(max([step.arrival for step in batch], default=0.0))
            has_logs = self._logs.waiting or LOG_SOURCE in [step.source for step in batch]
            batch = self._erasing.screen(batch) if context.erasures else batch
            batch = self._logs.join(batch) if has_logs else batch
        for step in batch:
            if step.arrival >= self._timers.due and advance:
                advance(step.arrival)
            key = step.trace_id + step.run_id
            run = self.open.get(key) or self._open(key, step)
            if run is None:
                continue
            if run.packed or (context.live and key not in in_use):
                self._packing.use(run)
            if step.span_id in run.ledger.links or (run.ledger.earlier and self._is_surplus(run, step.span_id)):
                context.duplicates += 1
                continue
            self._touched[key] = run
            first_account = self._fold(run, step)
            if run.detectors is None:
                continue
            if step.dialogue or step.kind == "handoff" or run.ledger.inferred:
                first_account = self._infer(run, step) and first_account
            if step.refusal:
                record_refusal(run, *step.refusal, self._output, self._signalling)
            self._detection.step(run, step, first_account)
            if not run.slot:
                self._arm(run)
            if orders and orders.kills and self._hearing:
                self._hearing.obey(run)

    def _unpacked_runs(self, trace_id: str) -> list[RunState]:
        runs = self._kept.of_trace(trace_id)
        for run in runs:
            if run.packed:
                run.unpack()
                self._packing.in_use[run.key] = run
        return runs

    def _take_messages(self, run: RunState, call: Step) -> None:
        run.span_id = call.span_id
        self._infer(run, call)
        self._detection.step(run, call, first_account=False)

    def _log_deadline(self, arrival: float) -> float:
        return self.outages.deadline(arrival, self.context.settings.runs.idle_seconds)

    def _fold(self, run: RunState, step: Step) -> bool:
        """Add the step to its run. False if its call was known from another span."""
        is_root = not step.parent_id or step.span_id == step.run_id
        if run.true_arrival:  # its first step after an outage: its timers are set anew
            run.forget_outages()
            self._disarm(run)
        run.add(step, is_root)
        ledger, first_account = run.ledger, True
        if step.kind in CALL_KINDS:
            first_account = ledger.add_call(step, self.context.prices.cost)
        else:
            ledger.add_other(step, self.context.prices.cost)
        if run.kill and self._signalling:
            self._signalling.follow(run, step, first_account and step.kind in CALL_KINDS, is_root)
        if len(ledger.links) >= 2 * WINDOW:
            ledger.trim()
        if run.detectors is not None:
            if is_root and run.slot:
                self._schedule(run)
        elif step.kind != "other":
            run.detectors = {plugin.key: plugin.new() for plugin in self.context.run_plugins}
            self._disarm(run)
            if self._signalling:
                self._signalling.opened(run)
        elif is_root or not run.slot:
            self._schedule(run)
        return first_account

    def _infer(self, run: RunState, step: Step) -> bool:
        """Show the detectors the calls that only this step's prompt tells of. False if a prompt told of its own."""
        calls, known = run.ledger.infer(step)
        for call in calls:
            self._detection.step(run, call, True)
        return not known

    def _open(self, key: str, step: Step) -> RunState | None:
        context = self.context
        if key in self._kept.gone:
            context.limits_hit["closed_spans"] += 1
            return None
        run = self.closed.get(key)
        if run is None:
            arrival = step.arrival
            began = arrival - (step.end - step.start)
            run = RunState(step.trace_id, step.run_id, step.agent, step.start, step.end, arrival, arrival, began)
            run.key, run.context, run.observe, run.now = key, context, self._observe, arrival
            run.ledger = Ledger()
            run.totals = run.ledger.totals
            if key in self._preludes:
                self._preludes.hand_to(run)
            if run.run_id:
                self._kept.by_trace.add(run.trace_id, key, run)
        elif step.span_id in run.ledger.links or step.span_id in run.ledger.earlier_ids:
            context.duplicates += 1
            return None
        else:
            self.closed.take(key)
            run.status, run.slot = "open", 0
            run.totals = run.ledger.reopen(context.prices.cost)
        if len(self.open) >= context.settings.limits.open_runs * self._share:
            context.limits_hit["open_runs"] += 1
            self._close(next(iter(self.open.values())))
        self.open[key] = run
        return run

    def _is_surplus(self, run: RunState, span_id: str) -> bool:
        """Whether a long run is past its limit, or has had this span before its window."""
        if run.spans >= self.context.settings.limits.spans_per_run:
            self.context.limits_hit["spans_per_run"] += 1
            return True
        return span_id in run.ledger.earlier_ids

    def _send_observation(self, detector: str, agent: str, subject: str, hook: str, value: Any, run: Origin) -> None:
        self._output.observations.append(Observation.of(detector, agent, subject, hook, value, run))

    def _arm(self, run: RunState) -> None:
        self._detection.set_timers(run)
        self._schedule(run)

    def _disarm(self, run: RunState) -> None:
        if run.slot:
            self._timers.cancel(run.key, run.slot)
            run.slot = 0

    def _deadline(self, run: RunState) -> float:
        waits = self.context.settings.runs
        return run.last_arrival + (waits.grace_seconds if run.rooted else waits.idle_seconds)

    def _schedule(self, run: RunState) -> None:
        """Steps move a run's deadline but not its timer, which looks again when it fires."""
        self._disarm(run)
        when = self._deadline(run)
        run.slot = self._timers.set(run.key, min(when, *run.wake.values()) if run.wake else when)

    def advance(self, now: float) -> None:
        if self._untimed:
            self._retime()
        for key, when in self._timers.fire(now):
            run = self.open.get(key)
            if run is None or (run.heard < self.outages.over and self._postpone(run, when)):
                continue
            run.now, run.span_id, run.slot = when, None, 0
            if run.wake and min(run.wake.values()) <= when:
                self._touched[key] = run
                self._packing.use(run)
                self._detection.fire_timers(run, run.wake)
            if self._deadline(run) <= when:
                self._close(run)
            else:
                self._schedule(run)
        if not self.context.live:  # files come in any order, so there a run's age says nothing
            return
        if self.open:  # else an idle server would have something to save
            self.outages.note(now)
        if now >= self.outages.over:  # until then, what was held up may yet come
            self.closed.expire(now)
            self._preludes.expire(now)
            self._logs.waiting.expire(now)
        self._packing.make_room()

    def _postpone(self, run: RunState, when: float) -> bool:
        """Move a timer that has fired past the outages since the run's last span. False if none is new."""
        seconds = self.outages.deadline(run.heard, when - run.last_arrival) - when
        if seconds < ROUNDING_SECONDS:
            return False
        run.true_arrival = run.heard
        run.move_timers(seconds)
        self._schedule(run)
        return True

    def _retime(self) -> None:
        for key in self._untimed[-RETIMED_AT_ONCE:]:
            if run := self.open.get(key):
                self._touched[key] = run
                self._packing.use(run)
                self._arm(run)
        del self._untimed[-RETIMED_AT_ONCE:]

    def excuse(self, since: float, until: float) -> None:
        if set_back := self.outages.add(since, until, reach=self.outages.latest):
            for run in self.open.values():
                run.forget_outages()
                if run.last_arrival > until:  # it must not wait until the clock has made up for that
                    run.move_timers(-set_back)
                    run.began -= set_back  # `first_arrival` stays, since history knows the run by it
                self._touched[run.key] = run
                self._schedule(run)

    def _close(self, run: RunState) -> None:
        key = run.key
        del self.open[key]
        self._packing.release(run)
        self._disarm(run)
        run.status = "finished" if run.rooted else "idle"
        run.span_id = run.wake = None
        if run.detectors is None:
            self._touched[key] = None  # nothing but links: ordinary traffic, and no run so far
            self._preludes.keep(run)
            self._kept.by_trace.remove(run.trace_id, key)
            return
        run.totals = run.ledger.close(self.context.prices.cost)
        self._detection.close(run)
        if self._signalling:
            self._signalling.closed(run)
            if run.real:
                self._tell_closed(run)
        self._touched[key] = run
        self.closed.put(key, run)
        if self.context.erasures:
            self._erasing.review([run])

    def _tell_closed(self, run: RunState) -> None:
        self._output.closed.append(ClosedRun(run.summary(self._with_calls), run.reported_until))
        run.reported_until = max(run.end, 1e-9)  # never 0, which stands for the first close

    def _let_go(self, run: RunState) -> None:
        """Nobody waits for a run from a file, so it is told once, when nothing can change it any more."""
        if run.real and not self.context.live:
            self._output.closed.append(ClosedRun(run.summary(self._with_calls), 0.0))

    def close_all(self) -> None:
        for run in list(self.open.values()):
            self._close(run)

    def hear(self, record: AnyRecord) -> None:
        """The context's orders must have heard it first. An order about a trace is for that trace's stage alone."""
        if isinstance(record, Erasure):
            self._erasing.review(self._kept.all())
            self._preludes.erase(self.context.erasures)
            self._logs.erase(self.context.erasures)
        for run in self._hearing.hear(record) if self._hearing else ():
            self._touched[run.key] = run
            if run.real and run.status != "open":
                self._tell_closed(run)

    def drain(self) -> Output:
        return self._output.drain()

    def changed_runs(self) -> list[RunState]:
        """Since the last checkpoint."""
        return [run for run in self._touched.values() if run and run.real]

    def adopt_settings(self) -> None:
        limit = self.context.settings.limits.closed_spans * self._share
        self.closed.limit = self._kept.gone.limit = self._preludes.limit = limit
        for run in self._kept.all():
            if not run.packed and (before := run.detectors) is not None:
                run.detectors = {
                    plugin.key: plugin.adopt(before.get(plugin.key)) for plugin in self.context.run_plugins
                }
        self._untimed = [key for key, run in self.open.items() if run.is_untimed]

    def state(self) -> Mapping[str, State]:
        return {"runs": self, "preludes": self._preludes, "logs": self._logs.waiting, "outages": self.outages}

    def needs_saving(self) -> bool:
        return len(self._touched) > UNSAVED_RUNS * self._share

    def changed(self) -> list[str]:
        keys = list(self._touched)
        self._touched.clear()
        return keys

    def keys(self) -> list[str]:
        return [*self._kept.gone, *self.closed, *self.open]

    def dump(self, key: str) -> bytes | None:
        if run := self.open.get(key) or self.closed.get(key):
            return run.dump()
        return b"" if key in self._kept.gone else None

    def restore(self, key: str, value: bytes) -> None:
        if not value:
            self._kept.gone.put(key, None)
            return
        run = RunState.restore(value, self.context, self._observe)
        if run.run_id:
            self._kept.by_trace.add(run.trace_id, key, run)
        if run.status == "open":
            self.open[key] = run
            if self._signalling and run.detectors is not None:
                self._signalling.opened(run)
            if run.is_untimed:
                self._untimed.append(key)
            self.outages.note(run.heard)
            self._schedule(run)
            self._packing.use(run)
        else:
            self.closed.put(key, run)
