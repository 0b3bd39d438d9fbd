"""The spans of a run that have started and not yet ended: what a kill finds in flight."""

import asyncio
import threading
from collections.abc import Container, Iterator

from opentelemetry.sdk.trace import Span

from spanwatch.agent.transport.kinds import Kinds, by_callback
from spanwatch.protocol.stamps import KILLED


def running_task() -> asyncio.Task[object] | None:
    loop = asyncio._get_running_loop()  # the one form that does not raise, which would cost every span
    return asyncio.current_task(loop) if loop else None


class Flight:
    """One open span, and who opened it. Its kind is worked out only after a kill."""

    __slots__ = ("killed", "kinds", "parent", "span", "task", "thread")

    def __init__(self, span: Span, parent: "Flight | None", kinds: Kinds) -> None:
        self.kinds = kinds
        self.span = span
        self.parent = parent
        self.task = running_task()
        self.thread = threading.get_ident()
        self.killed = False

    def kind(self) -> str:
        return self.kinds.of(self.span)

    def lineage(self) -> Iterator["Flight"]:
        """This span, then its ancestors."""
        flight: Flight | None = self
        while flight:
            yield flight
            flight = flight.parent

    def mark_killed(self) -> None:
        self.killed = True
        if self.span.is_recording():
            self.span.set_attribute(KILLED, True)

    def may_start(self, routers: Container[str]) -> bool:
        """Whether a killed run may still open this span: only as a part of a tool's work, or of cleaning up."""
        kind = self.kind()
        if kind in ("embedding", "retrieval", "sandbox", "guardrail"):
            return any(flight.kind() == "tool" for flight in self.lineage())
        if kind not in ("model", "tool") and self.span.name.removeprefix("execute_task ") in routers:
            return True
        return kind in ("other", "evaluation")

    def elsewhere(self) -> bool:
        """Whether another task or thread may still be working in this span."""
        if self.killed and (self.task or by_callback(self.span)):
            return False
        if by_callback(self.span) and self.parent and not self.parent.span.is_recording():
            return False  # it was cancelled while the callback was opening it, so no callback will end it
        if self.task:
            return self.in_another_task()
        return self.thread != threading.get_ident()

    def in_another_task(self) -> bool:
        return self.task is not None and not self.task.done() and self.task is not running_task()


def calls(flights: list[Flight]) -> tuple[list[Flight], list[Flight]]:
    """The model calls and the tools at work. A tool that only waits for a sub-agent's model is not at work."""
    kinds = {flight: flight.kind() for flight in flights}
    models = [flight for flight in flights if kinds[flight] == "model"]
    waiting = {above for model in models for above in model.lineage()}
    waiting.update(flight.parent for flight in flights if flight.parent and kinds[flight] == "unknown")
    tools = [f for f in flights if kinds[f] in ("tool", "sandbox", "unknown") and f not in waiting and not f.killed]
    return models, tools
