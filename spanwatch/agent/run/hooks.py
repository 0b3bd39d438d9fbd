"""Calls code that may or may not be asynchronous as a block ends. Its failure is logged, and changes nothing."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from spanwatch.agent.run.flight import running_task

log = logging.getLogger("spanwatch")

_tasks: set[asyncio.Task[None]] = set()  # an event loop holds its tasks only weakly


def call_hook(hook: Callable[[], object], what: str) -> None:
    """Under a running event loop, which cannot be waited for here, an asynchronous hook finishes later."""
    with logging_failure(what):
        if inspect.isawaitable(result := hook()):
            rest = await_hook(lambda: result, what)
            if running_task():
                _tasks.add(task := asyncio.create_task(rest))
                task.add_done_callback(_tasks.discard)
            else:
                asyncio.run(rest)


async def await_hook(hook: Callable[[], object], what: str) -> None:
    with logging_failure(what):
        if inspect.isawaitable(result := hook()):
            await result


@contextmanager
def logging_failure(what: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("%s failed", what)
