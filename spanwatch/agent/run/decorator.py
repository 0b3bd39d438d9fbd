"""`@watch.run()`: one run for each call, which lasts until any stream that the call gives has been read."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from spanwatch.agent.run.generators import Stream, async_relay, cover, is_stream, relay

if TYPE_CHECKING:
    from spanwatch.agent.run.block import Block


def decorate(function: Callable[..., Any], new_block: Callable[[], "Block"]) -> Callable[..., Any]:
    """The wrapper is the same kind of function, since web frameworks choose how to call it by that."""

    def called(*args: Any, **kwargs: Any) -> Any:
        with (block := new_block()) as run:
            result = function(*args, **kwargs)
            return cover(result, block) if is_stream(result) and not run.killed else result

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        async with (block := new_block()) as run:
            result = await function(*args, **kwargs)
            return cover(result, block) if is_stream(result) and not run.killed else result

    def start(*args: Any, **kwargs: Any) -> Stream:
        with (block := new_block()):
            return Stream(block, function(*args, **kwargs))

    async def async_start(*args: Any, **kwargs: Any) -> Stream:
        async with (block := new_block()):
            return Stream(block, function(*args, **kwargs))

    wraps = functools.wraps(function)
    if inspect.isgeneratorfunction(function):
        return wraps(relay(start))
    if inspect.isasyncgenfunction(function):
        return wraps(async_relay(async_start))
    return wraps(awaited) if inspect.iscoroutinefunction(function) else wraps(called)
