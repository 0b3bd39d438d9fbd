"""Ways to run and to wait that both servers need."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf

STOP_SECONDS = 30  # for a job that has been cancelled


async def race(*jobs: Awaitable[object]) -> None:
    """Runs the jobs until one ends, and then stops the others. Raises what any has raised."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=STOP_SECONDS)
    for task in (*ended, *tasks):
        if task.done() and not task.cancelled():
            task.result()


async def at_most(seconds: float, work: Awaitable[object]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await work


async def until(condition: Callable[[], object], seconds: float = inf, pause: float = 0.01) -> bool:
    """Polls, so it is for short waits. False if the time ran out."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(pause)
    return True
