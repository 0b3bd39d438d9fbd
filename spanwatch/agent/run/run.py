"""One run of an agent in this process, and how a kill brings it to a stop."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from opentelemetry import baggage, trace
from opentelemetry.context import Context, create_key, get_value

from spanwatch.agent.run.flight import Flight, calls, running_task
from spanwatch.agent.transport.kinds import scope_of
from spanwatch.agent.transport.link import Link
from spanwatch.agent.transport.signals import RunKilled, Signal, Stop
from spanwatch.protocol.stamps import AGENT, BLOCK_SCOPE, RUN_ID, Stamps, dimensions_in

# In OpenTelemetry's context, so that whatever carries a trace to another thread carries its run too.
RUN = create_key("spanwatch-run")

TOOL_PATIENCE = 30.0  # how long a killed run's tools are waited for
UNWINDING_PATIENCE = 1.0  # and how long its framework is given to clean up


def run_in(context: Context | None = None) -> "Run | None":
    """The run of this context or else of the current one, even if its block has ended."""
    return cast("Run | None", (context and get_value(RUN, context)) or get_value(RUN))


def current_run() -> "Run | None":
    """The run whose block the caller is in, for a tool or a framework's hook."""
    run = run_in()
    return run if run and run.open else None


def inherited(context: Context | None = None) -> Stamps:
    """The stamps of a run that began in another process, if its baggage and its trace have both come along."""
    carried = baggage.get_all(context)
    run_id, agent = carried.get(RUN_ID), carried.get(AGENT)
    if run_id and agent and trace.get_current_span(context).get_span_context().is_valid:
        return {RUN_ID: str(run_id), AGENT: str(agent)}
    return {}


class Run:
    """What `watch.run()` gives. Set `outcome` to any short word of yours, such as "success"."""

    def __init__(self, link: Link, trace_id: str, stamps: Stamps) -> None:
        self.trace_id = trace_id
        self.run_id = str(stamps[RUN_ID])
        self.outcome: str | None = None
        self.open = True
        self.steered = False  # it has taken a hint
        self.link = link
        self.stamps = stamps
        self.flights: dict[int, Flight] = {}  # by span id, oldest first
        self.kill: Signal | None = None
        self.cancelled: set[asyncio.Task[object]] = set()
        self.refusals = 0
        self.paused = False  # it is a stream, and its task is busy with the reader's own work
        self.surfaced = False  # an inner block has raised RunKilled, so the caller's code may have answered it
        self.repairs: set[Callable[[], object]] = set()  # called, and awaited if need be, when a kill ends the block
        self.routers: set[str] = set()  # the names of functions that only choose the next step
        self._heard: set[str] = set()  # signals come again after each reconnection
        self._hints: deque[Signal] = deque(maxlen=1)  # the latest, until it is taken

    @property
    def killed(self) -> bool:
        return self.kill is not None

    def check(self) -> None:
        """Stop here if the run has been killed. Each model or tool span does the same as it starts."""
        self.link.start()
        if self.kill:
            raise Stop(self.kill) if self.open else RunKilled(self.kill)

    def hint(self) -> str | None:
        """Advice from the server for the next prompt, if there is any. Each hint is given out once."""
        try:
            steer = self._hints.pop()
        except IndexError:
            return None
        self.steered = True
        self.link.acknowledge(steer)
        return steer.hint

    def admit(self, resource: Stamps) -> None:
        """Kill this run as it begins, if the server would. `resource` has the stamps that every span gets."""
        dimensions = dimensions_in(resource | self.stamps)
        if refusal := self.link.refusal(str(self.stamps[AGENT]), dimensions, self.trace_id):
            self.stamps = self.stamps | refusal.stamps()
            self.kill = refusal.signal(self.trace_id, self.run_id)

    def hear(self, signal: Signal) -> None:
        """Act on a signal for this run, on any thread."""
        if signal.id in self._heard:
            return
        self._heard.add(signal.id)
        if signal.action == "steer" and signal.hint:
            self._hints.append(signal)
        elif signal.action == "kill":
            self.link.acknowledge(signal)
            self.kill = self.kill or signal
            self.interrupt()

    def interrupt(self) -> None:
        """Have each event loop that the run uses cancel its model calls."""
        for loop in {flight.task.get_loop() for flight in self._in_flight() if flight.task}:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._cancel, loop)

    def _cancel(self, loop: asyncio.AbstractEventLoop) -> None:
        flights = self._in_flight()
        owners = self._owners(loop)
        models, tools = calls(flights)
        if self.paused or not (self.open and owners and (models or self.cancelled)):
            return
        # Frameworks unwind cleanly when cancelled from the top, but that would take a tool at work with it.
        if tools:
            spared = {above.task for tool in tools for above in tool.lineage()}
            models = [model for model in models if model.task in owners and model.task not in spared]
            tasks = {model.task for model in models if model.task}
            flights = models
        else:
            # The model's own task too, or its answer could be saved while the cancellation is on its way down.
            tasks = {owners[0], *(model.task for model in models if model.task and model.task in owners)}
        for flight in flights:
            flight.mark_killed()
        self._cancel_once(tasks)

    def _owners(self, loop: asyncio.AbstractEventLoop) -> list[asyncio.Task[object]]:
        """The loop's tasks that have a span open, from the outermost."""
        return [f.task for f in self._in_flight() if f.task and f.task.get_loop() is loop and not f.task.done()]

    def _cancel_once(self, tasks: set[asyncio.Task[object]]) -> None:
        for task in tasks - self.cancelled:
            self.cancelled.add(task)
            task.cancel()

    def refused_in(self, task: asyncio.Task[object]) -> None:
        """A refusal may end a background task at a point where its framework tells nobody, and waits for ever."""
        task.remove_done_callback(self._look_in_later)
        task.add_done_callback(self._look_in_later)

    def _look_in_later(self, task: asyncio.Task[object]) -> None:
        if self.open:
            task.get_loop().call_later(UNWINDING_PATIENCE, self._cancel_if_unnoticed, task)

    def _cancel_if_unnoticed(self, task: asyncio.Task[object]) -> None:
        if not (self.open and task._log_traceback):  # asyncio clears this when someone takes the task's exception
            return
        if self.paused or self.has_tools_at_work():
            self._look_in_later(task)
        else:
            task.exception()
            self._cancel_once(set(self._owners(task.get_loop())[:1]))

    def working_tools(self) -> list[Flight]:
        """The tools that other tasks and threads have yet to finish."""
        return [tool for tool in calls(self._in_flight())[1] if tool.elsewhere()]

    def is_unwinding(self) -> bool:
        """Whether another task, such as one that a framework has cancelled and not waited for, has spans to end."""
        return any(flight.in_another_task() for flight in self._in_flight())

    def has_tools_at_work(self) -> bool:
        return bool(calls(self._in_flight())[1])

    def has_agent_spans(self) -> bool:
        """Whether a framework is in the middle of something."""
        return any(scope_of(flight.span) != BLOCK_SCOPE and flight.kind() != "other" for flight in self._in_flight())

    def move(self, top: Flight) -> None:
        """A stream is now read by this task or thread, which takes over the spans that its last reader opened."""
        before = top.task, top.thread
        here = running_task(), threading.get_ident()
        if before != here:
            for flight in self._in_flight():
                if (flight.task, flight.thread) == before and top in flight.lineage():
                    flight.task, flight.thread = here

    def end_abandoned(self) -> None:
        """End the spans that a kill has left open, as several frameworks do with theirs."""
        flights = self._in_flight()
        models, tools = calls(flights)
        working = [call for call in models + tools if call.elsewhere()]
        for flight in reversed(flights):
            if flight not in working and flight.span.is_recording():
                flight.mark_killed()
                flight.span.end()

    def _in_flight(self) -> list[Flight]:
        return list(self.flights.copy().values())  # other threads add and remove spans meanwhile
