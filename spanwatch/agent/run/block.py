"""`watch.run(...)` as a `with` block or an `async with` block."""

import asyncio
import functools
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, Token, copy_context
from dataclasses import dataclass

from opentelemetry import baggage, context, trace

from spanwatch.agent.run.flight import running_task
from spanwatch.agent.run.hooks import await_hook, call_hook
from spanwatch.agent.run.run import RUN, TOOL_PATIENCE, UNWINDING_PATIENCE, Run, current_run, inherited, run_in
from spanwatch.agent.run.tracker import Tracker
from spanwatch.agent.transport.link import Link
from spanwatch.agent.transport.signals import RunKilled
from spanwatch.agent.transport.waiting import Waiting
from spanwatch.content.values import label
from spanwatch.protocol.stamps import AGENT, BUDGET, DIMENSION_PREFIX, KILL_REASON, RUN_ID, Stamps

ON_KILL = "the on_kill hook"
REPAIR = "closing a killed run's stream"


@dataclass(eq=False, repr=False)
class Watcher:
    """What all the blocks of one `connect()` share."""

    link: Link
    tracker: Tracker
    tracer: trace.Tracer
    resource: Stamps  # what every span gets from the provider's resource
    prepare: Callable[[], None]  # readies any framework that has been imported for kills
    on_kill: Callable[[RunKilled], object] | None


def _callers_run(ended: Run | None) -> Stamps:
    """The stamps that came in baggage, unless this is a task that has outlived the run which made it."""
    joined = inherited()
    return {} if ended and ended.run_id == joined.get(RUN_ID) else joined


class Block:
    """Opens a run. Inside another run, here or in the process that called us, it is a sub-agent of that run."""

    _run: Run
    _task: asyncio.Task[object] | None

    def __init__(self, watch: Watcher, name: str, stamps: Stamps) -> None:
        self._watch = watch
        self._name = name
        self._stamps = stamps
        self._handed_over = False
        self._token: Token[context.Context] | None = None

    def __enter__(self) -> Run:
        if self._handed_over:
            self._handed_over = False
            self.resume()
            return self._run
        if self._token:
            raise RuntimeError("this block is already open: call watch.run() once for each run")
        self._watch.prepare()
        outer = run_in()
        self._nested = bool(outer and outer.open)
        joined = outer.stamps if outer and outer.open else _callers_run(outer)
        self._root = not joined
        if self._root:
            self._watch.link.informed().block()
            if trace.get_current_span().get_span_context().is_valid:  # an operator may have killed this trace
                self._watch.link.share()
        self._span = self._start_span(joined)
        run = self._run = outer if outer and self._nested else self._new_run()
        self._flight = self._watch.tracker.adopt(self._span, run)
        self._note_task()

        inside = context.set_value(RUN, run, trace.set_span_in_context(self._span))
        for name in (RUN_ID, AGENT):
            inside = baggage.set_baggage(name, run.stamps[name], inside)
        self._token = context.attach(inside)
        if self._root:
            run.admit(self._watch.resource)
        elif not self._nested:
            run.link.follow(run.trace_id, run.run_id).block_off_loop()
        if not self._nested:
            run.link.holdings.enter(run)
            if kill := run.link.kills.find(run.trace_id, run.run_id):  # it has come already
                run.hear(kill)
        if run.killed:
            self.__exit__(None, None, None)
        return run

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._handed_over:
            return
        for repair in self._repairs():
            call_hook(repair, REPAIR)
        if killed := self._leave(error):
            if self._watch.on_kill and not self._nested:
                call_hook(functools.partial(self._watch.on_kill, killed), ON_KILL)
            raise killed from error

    async def __aenter__(self) -> Run:
        if not self._handed_over:
            await self._watch.link.informed().wait()
            if not current_run() and (joined := _callers_run(run_in())):
                trace_id = trace.get_current_span().get_span_context().trace_id
                await self._watch.link.follow(trace.format_trace_id(trace_id), str(joined[RUN_ID])).wait()
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._handed_over:
            return
        try:
            if self._run.killed and not self._nested and not self._outranks_kill(error):
                await Waiting(lambda: not self._run.working_tools(), TOOL_PATIENCE, 0.01).wait()
                await Waiting(lambda: not self._run.is_unwinding(), UNWINDING_PATIENCE, 0.01).wait()
                for repair in self._repairs():
                    await await_hook(repair, REPAIR)
        except asyncio.CancelledError as cancelled:
            if self._outranks_kill(error := cancelled):
                self._leave(error)
                raise
        if killed := self._leave(error):
            if self._watch.on_kill and not self._nested:
                await await_hook(functools.partial(self._watch.on_kill, killed), ON_KILL)
            raise killed from error

    def own_context(self) -> Context:
        """Leave the caller's context. A stream runs in this copy of it, which its reader never sees."""
        if self._token:
            self._context = copy_context()
            self._detach()
        return self._context

    def hand_over(self) -> None:
        """Keep the run open, until a stream enters this block again and ends it."""
        self.own_context()
        self.pause()
        self._handed_over = True

    def abandon(self) -> None:
        """A generator that is dropped before its first item runs none of its code, so it cannot close the block."""
        if self._handed_over:
            with suppress(GeneratorExit), self:
                raise GeneratorExit

    def pause(self) -> None:
        """A stream's reader is about to do its own work, which a kill must not cancel."""
        self._task = None
        if not self._nested:
            self._run.paused = True

    def resume(self) -> None:
        """A stream goes on, perhaps in another task or thread than before."""
        run = self._run
        self._note_task()
        if self._flight:
            run.move(self._flight)
        if not self._nested:
            run.paused = False
        if run.kill:
            run.interrupt()

    def _note_task(self) -> None:
        self._task = running_task()
        self._cancelling = self._task.cancelling() if self._task and self._task not in self._run.cancelled else 0

    def _detach(self) -> None:
        if token := self._token:
            self._token = None
            context.detach(token)

    def _repairs(self) -> list[Callable[[], object]]:
        return list(self._run.repairs) if self._run.kill and not self._nested else []

    def _start_span(self, joined: Stamps) -> trace.Span:
        # A sub-agent's budget would be held against the whole run, so only the root's counts.
        own = {key: value for key, value in self._stamps.items() if self._root or key not in BUDGET.values()}
        self._stamps_here = {AGENT: self._watch.link.service} | own | joined
        name = self._name or "run"
        operation, key = ("invoke_workflow", "workflow") if self._root else ("invoke_agent", "agent")
        attributes = {"gen_ai.operation.name": operation, f"gen_ai.{key}.name": name, **self._stamps_here}
        return self._watch.tracer.start_span(name, attributes=attributes)

    def _new_run(self) -> Run:
        ids = self._span.get_span_context()
        stamps = {RUN_ID: trace.format_span_id(ids.span_id)} | self._stamps_here
        self._span.set_attribute(RUN_ID, stamps[RUN_ID])
        return Run(self._watch.link, trace.format_trace_id(ids.trace_id), stamps)

    def _outranks_kill(self, error: BaseException | None) -> bool:
        """Whether this is someone else's way of ending the task or the program, which must get through."""
        if isinstance(error, asyncio.CancelledError) and self._task:
            return self._task.cancelling() > self._cancelling + (self._task in self._run.cancelled)
        return isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit)

    def _leave(self, error: BaseException | None) -> RunKilled | None:
        """Close the block, and say what to raise in place of `error`."""
        run, span = self._run, self._span
        self._detach()
        if not self._nested:
            run.open = False
            run.link.holdings.leave(run)
        kill = run.kill
        outranked = self._outranks_kill(error)
        if self._task in run.cancelled:
            run.cancelled.discard(self._task)
            self._task.uncancel()

        if run.outcome is not None and not self._nested:
            outcome: Stamps = {DIMENSION_PREFIX + "outcome": label(str(run.outcome))}
            span.set_attributes(outcome)
            run.stamps = run.stamps | outcome
        if kill:
            span.set_attribute(KILL_REASON, kill.reason)
            span.set_status(trace.StatusCode.ERROR, f"killed: {kill.reason}")
            if self._flight:
                self._flight.mark_killed()
        elif isinstance(error, Exception):
            span.set_attribute("error.type", type(error).__qualname__)
            span.record_exception(error)
            span.set_status(trace.StatusCode.ERROR, f"{type(error).__name__}: {error}")
        if kill and not self._nested:
            run.end_abandoned()  # this block's span is the last of them
        if span.is_recording():
            span.end()
        if not self._nested:
            self._watch.tracker.release(run)
        if not kill or outranked:
            return None
        run.surfaced = run.surfaced or self._nested
        return RunKilled(kill)
