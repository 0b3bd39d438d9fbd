"""Keeps a run open for as long as a generator, or a web framework's streamed response, is being read."""

import contextvars
import inspect
import sys
import time
import types
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator
from contextlib import aclosing
from functools import partial
from typing import Any

from spanwatch.agent.run.block import Block
from spanwatch.agent.run.notices import Headers, closing_notice
from spanwatch.agent.run.run import TOOL_PATIENCE, UNWINDING_PATIENCE, Run
from spanwatch.agent.transport.signals import RunKilled

MOST_WITHHELD = 1000


class WindDown:
    """How long a killed stream is still read, with its items withheld, so that it can stop by itself."""

    def __init__(self, run: Run, patience: float) -> None:
        self._run = run
        self._patience = patience
        self._began = time.monotonic()
        self._withheld = 0

    def over(self) -> bool:
        """Asked once for each item."""
        self._withheld += 1
        waited = time.monotonic() - self._began
        if self._run.has_tools_at_work():
            return waited > TOOL_PATIENCE
        return waited >= self._patience or self._withheld > MOST_WITHHELD or not self._run.has_agent_spans()


def cover(result: Any, block: Block) -> Any:
    """What a decorated function returns. If that is a stream, the block ends when the reading does."""
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        block.hand_over()
        covered = _relay(result, block) if inspect.isgenerator(result) else async_relay(lambda: result, lambda: block)()
        weakref.finalize(covered, block.abandon)
        return covered
    if "body_iterator" in getattr(result, "__dict__", ()) and isinstance(result.body_iterator, AsyncIterable):
        # A response of Starlette or FastAPI. To pass on more than its headers would make a cycle, and keep an unsent
        # one's run open.
        result.body_iterator = _tell_of_kill(cover(_as_generator(result.body_iterator), block), result.raw_headers)
    return result


def _as_generator(chunks: AsyncIterable[Any]) -> AsyncGenerator[Any, None]:
    return chunks if isinstance(chunks, AsyncGenerator) else (chunk async for chunk in chunks)


async def _tell_of_kill(chunks: AsyncGenerator[Any, None], headers: Headers) -> AsyncGenerator[Any, None]:
    last = None
    try:
        async with aclosing(chunks):
            async for last in chunks:
                yield last
    except RunKilled as stop:
        if (notice := closing_notice(stop, headers, last)) is None:
            raise
        yield notice


def _relay(source: Generator[Any, Any, Any], block: Block) -> Generator[Any, Any, Any]:
    """Passes on the stream's items, and what is sent or thrown to it."""
    with block as run:
        context = block.own_context()
        advance: Callable[[Any], Any] = source.send
        value = None
        try:
            while not run.killed:
                item = context.run(advance, value)
                if not run.killed:
                    block.pause()
                    try:
                        advance, value = source.send, (yield item)
                    except Exception as error:
                        advance, value = source.throw, error
                    finally:
                        block.resume()
            wind_down = WindDown(run, patience=0)
            while not wind_down.over():
                context.run(next, source)
        except StopIteration as end:
            return end.value
        finally:
            context.run(source.close)


def async_relay(function: Callable[..., Any], new_block: Callable[[], Block]) -> Callable[..., Any]:
    """A function like `_relay`. An asynchronous generator cannot delegate, so the whole of it is here."""

    async def generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        async with (block := new_block()) as run:
            source, context = function(*args, **kwargs), block.own_context()
            advance: Callable[[Any], Awaitable[Any]] = partial(_first_step, source)
            value = None
            try:
                while not run.killed:
                    item = await _within(context, advance(value))
                    if not run.killed:
                        block.pause()
                        try:
                            advance, value = source.asend, (yield item)
                        except Exception as error:
                            advance, value = source.athrow, error
                        finally:
                            block.resume()
                # Closing an asynchronous generator does not close those that it reads, so they get time to unwind.
                wind_down = WindDown(run, UNWINDING_PATIENCE)
                while not wind_down.over():
                    await _within(context, anext(source))
            except StopAsyncIteration:
                pass
            finally:
                await _within(context, source.aclose())

    return generator


def _first_step(source: AsyncGenerator[Any, Any], value: None) -> Awaitable[Any]:
    """Hides the generator from the event loop, which at shutdown would close it in the wrong context."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return source.asend(value)
    finally:
        sys.set_asyncgen_hooks(*hooks)


@types.coroutine
def _within(context: contextvars.Context, steps: Any) -> Generator[Any, Any, Any]:
    """`await steps`, with each of them run in that context."""
    advance, value = steps.send, None
    while True:
        try:
            yielded = context.run(advance, value)
        except StopIteration as end:
            return end.value
        try:
            advance, value = steps.send, (yield yielded)
        except BaseException as error:
            advance, value = steps.throw, error
