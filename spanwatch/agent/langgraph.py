"""Leaves a LangGraph thread fit for its next turn after a kill.

LangGraph saves the model's tool calls before it runs them, and a provider refuses a conversation in which one has no
reply. The other frameworks close such calls when the next turn begins. LangGraph has no hook that is given the graph,
so the two methods that every run of a graph goes through are wrapped.
"""

import asyncio
import copy
import functools
import importlib
import importlib.util
import inspect
import re
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import contextmanager
from operator import itemgetter
from types import FunctionType
from typing import Any

from opentelemetry import context

from spanwatch.agent.run.hooks import logging_failure
from spanwatch.agent.run.run import Run, current_run
from spanwatch.agent.transport.waiting import Waiting

REPLY = "The run was stopped before this call returned a result. The tool may not have run."
NODE = "spanwatch"  # the node that the replies are saved as coming from
PATIENCE = 10.0  # for a checkpointer
_LAMBDA_NAMES = ("RunnableCallable", "Unnamed", "unknown")  # what the instrumentors call a lambda's span
_POINTERS = ("checkpoint_id", "checkpoint_map")  # they name where the run began, and not where it stopped

_wrapping = threading.Lock()


def keep_threads_whole() -> None:
    # Its instrumentors load langchain_core, while LangGraph itself may be imported only inside the block.
    if "langchain_core" in sys.modules:
        with _wrapping:
            _wrap_graphs()


@functools.cache
def _wrap_graphs() -> None:
    with logging_failure("preparing LangGraph for kills"):
        if importlib.util.find_spec("langgraph"):
            graph = importlib.import_module("langgraph.pregel").Pregel
            _wrap_innermost(graph, "stream", _wrap_stream)
            _wrap_innermost(graph, "astream", _wrap_astream)


def _wrap_innermost(holder: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Go beneath an instrumentor's wrapper, since closing its stream does not close the graph's."""
    method = inspect.getattr_static(holder, name)
    while type(method) is not FunctionType and hasattr(method, "__wrapped__"):
        holder, name, method = method, "__wrapped__", method.__wrapped__
    setattr(holder, name, wrap(method))


def _join(graph: Any) -> Run | None:
    """The current run, which will let this graph's routers start: a node's result is lost if its router is refused."""
    if run := current_run():
        branches = getattr(getattr(graph, "builder", None), "branches", {})  # only a StateGraph has them
        for of_node in branches.values():
            for branch in of_node.values():
                run.routers.update([branch.path.name] if branch.path.name else _LAMBDA_NAMES)
    return run


def _wrap_stream(stream: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stream)
    def wrapper(graph: Any, input: Any, config: Any = None, **options: Any) -> Generator[Any, None, Any]:
        chunks = stream(graph, input, config, **options)
        run = _join(graph)
        if not (run and graph.checkpointer):
            return (yield from chunks)
        thread = _Thread(graph, config, chunks)
        run.repairs.add(thread.repair)  # for a reader that stops reading, and keeps the stream
        try:
            return (yield from chunks)
        finally:
            if run.killed:
                thread.repair()
            run.repairs.discard(thread.repair)

    return wrapper


def _wrap_astream(astream: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(astream)
    async def wrapper(graph: Any, input: Any, config: Any = None, **options: Any) -> AsyncGenerator[Any, None]:
        chunks = astream(graph, input, config, **options)
        run = _join(graph)
        thread = _Thread(graph, config, chunks) if run and graph.checkpointer else None
        if run and thread:
            run.repairs.add(thread.async_repair)
        try:
            async for chunk in chunks:
                yield chunk
        finally:
            if run and thread:
                if run.killed:
                    await thread.async_repair()
                run.repairs.discard(thread.async_repair)
            await chunks.aclose()

    return wrapper


class _Thread:
    """One run of a graph on a saved conversation. It is repaired once, by its stream or by the block."""

    def __init__(self, graph: Any, config: Any, chunks: Any) -> None:
        from langchain_core.runnables import ensure_config

        self._graph = graph
        self._chunks = chunks
        settings = ensure_config(config)["configurable"]
        self._config = {"configurable": {key: value for key, value in settings.items() if key not in _POINTERS}}
        if graph.checkpointer is True:  # a subgraph with a memory of its own, which is saved under no task's id
            self._config["configurable"]["checkpoint_ns"] = re.sub(r":[^|]*", "", settings.get("checkpoint_ns", ""))
        self._repaired = False
        self._repairing: asyncio.Task[None] | None = None

    def repair(self) -> None:
        if self._repaired or self._chunks.gi_running:  # in another thread, which will come here itself
            return
        self._repaired = True
        self._chunks.close()
        with _repairing():
            if replies := self._replies(self._graph.get_state(self._config)):
                self._writer(replies).bulk_update_state(self._config, _supersteps(replies))

    async def async_repair(self) -> None:
        try:
            if not self._chunks.ag_running:  # else another task is in it, and will leave it soon
                await self._chunks.aclose()
        finally:
            # In a task of its own, which the kill's cancellation cannot cut short.
            self._repairing = self._repairing or asyncio.create_task(self._async_repair())
        await asyncio.wait([self._repairing], timeout=PATIENCE)

    async def _async_repair(self) -> None:
        await Waiting(lambda: not self._chunks.ag_running, PATIENCE, 0.01).wait()
        with _repairing():
            if replies := self._replies(await self._graph.aget_state(self._config)):
                await self._writer(replies).abulk_update_state(self._config, _supersteps(replies))

    def _replies(self, state: Any) -> dict[str, list[Any]]:
        """What to write to each list of messages that ends in unanswered tool calls."""
        from langgraph.channels import LastValue

        updates = {}
        for key, messages in state.values.items() if isinstance(state.values, dict) else ():
            if isinstance(messages, list) and (replies := _missing_replies(messages)):
                overwritten = isinstance(self._graph.channels[key], LastValue)
                updates[key] = [*messages, *replies] if overwritten else replies
        return updates

    def _writer(self, replies: dict[str, list[Any]]) -> Any:
        """The graph with a node that only writes. An update as a real node would run its edges, the user's code."""
        from langgraph.pregel import NodeBuilder

        node = NodeBuilder().write_to(**{key: itemgetter(key) for key in replies}).build()
        writer = copy.copy(self._graph)
        writer.nodes = writer.nodes | {NODE: node}
        return writer


def _missing_replies(messages: list[Any]) -> list[Any]:
    from langchain_core.messages import AIMessage, ToolMessage

    answered = set()
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            calls = [*message.tool_calls, *message.invalid_tool_calls]
            waiting = [call for call in calls if call["id"] and call["id"] not in answered]
            return [ToolMessage(REPLY, tool_call_id=call["id"], name=call["name"], status="error") for call in waiting]
        if not isinstance(message, ToolMessage):
            break
        answered.add(message.tool_call_id)
    return []


def _supersteps(replies: dict[str, list[Any]]) -> list[list[Any]]:
    """First end the run, which keeps the results of the tools that finished and drops the calls that wait."""
    from langgraph.constants import END
    from langgraph.types import StateUpdate

    return [[StateUpdate(None, END)], [StateUpdate(replies, NODE)]]


@contextmanager
def _repairing() -> Iterator[None]:
    """Outside the run, which would refuse the repair's spans, and with no spans at all."""
    token = context.attach(context.Context({context._SUPPRESS_INSTRUMENTATION_KEY: True}))
    try:
        with logging_failure("answering the tool calls that a kill left in a LangGraph thread"):
            yield
    finally:
        context.detach(token)
