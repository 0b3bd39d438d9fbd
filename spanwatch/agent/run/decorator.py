"""`@watch.run()`: one run for each call, which lasts until any stream that the call gives has been read."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from spanwatch.agent.run.block import Block
from spanwatch.agent.run.generators import async_relay, cover

P = ParamSpec("P")
R = TypeVar("R")


class BlockOrDecorator(Block):
    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        new_block = functools.partial(Block, self._watch, self._name or function.__name__, self._stamps)
        return cast(Callable[P, R], functools.wraps(function)(_wrapper(function, new_block)))


def _wrapper(function: Callable[..., Any], new_block: Callable[[], Block]) -> Callable[..., Any]:
    """It is the same kind of function, since web frameworks choose how to call it by that."""

    def called(*args: Any, **kwargs: Any) -> Any:
        with (block := new_block()) as run:
            result = function(*args, **kwargs)
            return result if run.killed else cover(result, block)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        async with (block := new_block()) as run:
            result = await function(*args, **kwargs)
            return result if run.killed else cover(result, block)

    def generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from called(*args, **kwargs))

    if inspect.isgeneratorfunction(function):
        return generator
    if inspect.isasyncgenfunction(function):
        return async_relay(function, new_block)
    return awaited if inspect.iscoroutinefunction(function) else called
