"""Keeps a run open for as long as a generator, or a web framework's streamed response, is being read."""

import contextvars
import inspect
import sys
import time
import types
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator
from contextlib import aclosing, closing, suppress
from functools import partial
from typing import Any

from spanwatch.agent.run.block import Block
from spanwatch.agent.run.notices import closing_notice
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


class Stream:
    """A generator that takes over an open block. It runs in a context of its own, which its reader never sees."""

    def __init__(self, block: Block, source: Any) -> None:
        self.block = block
        self.source = source
        self.context = contextvars.copy_context()
        self.begun = False
        block.hand_over()

    def abandon(self) -> None:
        """A generator that is dropped before its first item runs none of its code, so it cannot close the block."""
        if not self.begun:
            with suppress(GeneratorExit), self.block:
                raise GeneratorExit


def is_stream(result: Any) -> bool:
    """Whether this is a generator, or a response that has one in the way of Starlette and FastAPI."""
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        return True
    return "body_iterator" in getattr(result, "__dict__", ()) and isinstance(result.body_iterator, AsyncIterable)


def cover(result: Any, block: Block) -> Any:
    """What a decorated function returns in place of a stream. The block ends when the reading does."""
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        stream = Stream(block, result)

        async def started() -> Stream:
            return stream

        covered = _relay(stream) if inspect.isgenerator(result) else async_relay(started)()
        weakref.finalize(covered, stream.abandon)
        return covered
    result.body_iterator = _tell_of_kill(cover(_as_generator(result.body_iterator), block), result)
    return result


def _as_generator(chunks: AsyncIterable[Any]) -> AsyncGenerator[Any, None]:
    return chunks if isinstance(chunks, AsyncGenerator) else (chunk async for chunk in chunks)


def _tell_of_kill(chunks: AsyncGenerator[Any, None], response: Any) -> AsyncGenerator[Any, None]:
    headers = response.raw_headers  # not the response itself, which would be a cycle and keep an unsent one's run open

    async def body() -> AsyncGenerator[Any, None]:
        last = None
        try:
            async with aclosing(chunks):
                async for last in chunks:
                    yield last
        except RunKilled as stop:
            if (notice := closing_notice(stop, headers, last)) is None:
                raise
            yield notice

    return body()


def _relay(stream: Stream) -> Generator[Any, Any, Any]:
    """Passes on the stream's items, and what is sent or thrown to it."""
    stream.begun = True
    with stream.block as run:
        return (yield from _within(stream.context, _read(stream, run)))


def _read(stream: Stream, run: Run) -> Generator[Any, Any, Any]:
    with closing(stream.source) as source:
        advance, value = source.send, None
        try:
            while not run.killed:
                item = advance(value)
                if not run.killed:
                    stream.block.pause()
                    try:
                        advance, value = source.send, (yield item)
                    except Exception as error:
                        advance, value = source.throw, error
                    finally:
                        stream.block.resume()
            wind_down = WindDown(run, patience=0)
            while not wind_down.over():
                next(source)
        except StopIteration as end:
            return end.value


def async_relay(start: Callable[..., Awaitable[Stream]]) -> Callable[..., AsyncGenerator[Any, Any]]:
    """A function like `_relay`. An asynchronous generator cannot delegate, so the whole of it is here."""

    async def generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        stream = await start(*args, **kwargs)
        stream.begun = True
        block, source, context = stream.block, stream.source, stream.context
        async with block as run:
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
    """`yield from steps`, or `await steps`, with each of them run in that context."""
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
