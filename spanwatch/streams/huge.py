"""Reads huge spans in a process of its own. One cannot be cut, and a thread could not interrupt the work on it."""

import asyncio
import multiprocessing
import signal
from multiprocessing.pool import Pool

from spanwatch.engine.context import Context
from spanwatch.intake.otlp import Decoded, Undecodable
from spanwatch.settings import Settings

PATIENCE_SECONDS = 120  # then the process has died, or an extractor hangs

_context: Context | None = None  # in that process


class HugeSpans:
    """The process starts with the first such span, and ends with the server."""

    def __init__(self) -> None:
        self._pool: Pool | None = None
        self._free = asyncio.Lock()

    async def read(self, settings: Settings, data: bytes, is_json: bool, arrival: float) -> Decoded:
        """Raises Undecodable."""
        results: asyncio.Queue[Decoded | BaseException] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def give(result: Decoded | BaseException) -> None:
            loop.call_soon_threadsafe(results.put_nowait, result)

        async with self._free:
            ignore_ctrl_c = signal.signal, (signal.SIGINT, signal.SIG_IGN)
            pool = self._pool = self._pool or multiprocessing.get_context("spawn").Pool(1, *ignore_ctrl_c)
            pool.apply_async(_read, (settings, data, is_json, arrival), callback=give, error_callback=give)
            try:
                result = await asyncio.wait_for(results.get(), PATIENCE_SECONDS)
            except TimeoutError:
                self._pool = None
                await asyncio.to_thread(pool.terminate)
                raise Undecodable(f"one of its spans could not be read in {PATIENCE_SECONDS} s") from None
        if isinstance(result, BaseException):
            raise result if isinstance(result, Undecodable) else Undecodable(f"cannot read a huge span: {result}")
        return result


def _read(settings: Settings, data: bytes, is_json: bool, arrival: float) -> Decoded:
    global _context
    if _context is None or _context.settings != settings:
        _context = Context(settings)
    return (_context.intake.json if is_json else _context.intake.protobuf)(data, arrival)
