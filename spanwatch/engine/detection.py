"""Calls the hooks of a run's detectors, and passes on what they find."""

from math import inf

from spanwatch.engine.context import Context, Hooks
from spanwatch.engine.findings import RunFindings
from spanwatch.engine.run import RunState
from spanwatch.protocol.step import Step

SHORTEST_TIMER_SECONDS = 0.25


class Detection:
    """A detector that raises loses that one call, and the others go on."""

    def __init__(self, context: Context, findings: RunFindings) -> None:
        self._context, self._findings = context, findings

    def step(self, run: RunState, step: Step, first_account: bool) -> None:
        """`first_account` is False if the step's call was known from another span."""
        context, detectors = self._context, run.detectors
        assert detectors is not None
        if step.failed or step.empty:
            run.add_fault(step)
        if not first_account:
            hooks = context.on_update
        elif step.scores or run.allowance:
            hooks = context.on_step
        else:
            hooks = context.on_plain_step
        for plugin, key, hook in hooks[step.kind]:
            try:
                finding = hook(detectors[key], run, step)
            except BaseException as error:
                plugin.raised(error)
                continue
            if finding is not None:
                self._findings.report(run, plugin, finding)
        if first_account and (subjects := context.step_subjects[step.kind]):
            _tell_fleets(run, subjects, "on_step", step, (run, step))

    def close(self, run: RunState) -> None:
        context = self._context
        self._call(run, context.on_close)
        if run.real and not run.learned:
            run.learned = True
            if context.run_subjects:
                _tell_fleets(run, context.run_subjects, "on_close", run.summary(with_calls=False), (run,))

    def set_timers(self, run: RunState) -> None:
        run.wake, run.timing = {}, self._context.timing
        self._ask_timers(run, run.wake, self._context.on_timer)

    def fire_timers(self, run: RunState, wake: dict[str, float]) -> None:
        due = {key for key, time in wake.items() if time <= run.now}
        for key in due:
            del wake[key]
        hooks = [(plugin, key, hook) for plugin, key, hook in self._context.on_timer if key in due]
        self._call(run, hooks)
        self._ask_timers(run, wake, hooks)

    def _ask_timers(self, run: RunState, wake: dict[str, float], hooks: Hooks) -> None:
        assert run.detectors is not None
        for plugin, key, _ in hooks:
            try:
                seconds = self._context.timer[key](run.detectors[key], run)
                if seconds is not None and seconds < inf:
                    wake[key] = run.now + max(seconds, SHORTEST_TIMER_SECONDS)
            except BaseException as error:
                plugin.raised(error)

    def _call(self, run: RunState, hooks: Hooks) -> None:
        assert run.detectors is not None
        for plugin, key, hook in hooks:
            try:
                finding = hook(run.detectors[key], run)
            except BaseException as error:
                plugin.raised(error)
                continue
            if finding is not None:
                self._findings.report(run, plugin, finding)


def _tell_fleets(run: RunState, subjects: Hooks, hook: str, value: object, given: tuple[object, ...]) -> None:
    for plugin, key, subject_of in subjects:
        try:
            subject = subject_of(*given)
            if subject is not None:
                run.observe(key, run.agent if plugin.cls.per_agent else "", subject, hook, value, run)
        except BaseException as error:
            plugin.raised(error)
