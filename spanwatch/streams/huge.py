"""Reads huge spans in a process of its own. One cannot be cut, and a thread could not interrupt the work on it."""

import asyncio
import multiprocessing
import signal
from multiprocessing.pool import Pool

from spanwatch.engine.context import Context
from spanwatch.intake.otlp import Decoded, Undecodable
from spanwatch.settings import Settings
from spanwatch.streams.tasks import until

PATIENCE_SECONDS = 120  # then the process has died, or an extractor hangs

_context: Context | None = None  # in that process


class HugeSpans:
    """The process starts with the first such span, and ends with the server."""

    def __init__(self) -> None:
        self._pool: Pool | None = None
        self._free = asyncio.Lock()

    async def read(self, settings: Settings, data: bytes, is_json: bool, arrival: float) -> Decoded:
        """Raises Undecodable."""
        async with self._free:
            ignore_ctrl_c = signal.signal, (signal.SIGINT, signal.SIG_IGN)
            pool = self._pool = self._pool or multiprocessing.get_context("spawn").Pool(1, *ignore_ctrl_c)
            result = pool.apply_async(_read, (settings, data, is_json, arrival))
            if not await until(result.ready, PATIENCE_SECONDS):
                self._pool = None
                await asyncio.to_thread(pool.terminate)
                raise Undecodable(f"one of its spans could not be read in {PATIENCE_SECONDS} s")
        try:
            return result.get()
        except Exception as error:
            raise (
                error if isinstance(error, Undecodable) else Undecodable(f"cannot read a huge span: {error}")
            ) from None


def _read(settings: Settings, data: bytes, is_json: bool, arrival: float) -> Decoded:
    global _context
    if _context is None or _context.settings != settings:
        _context = Context(settings)
    return (_context.intake.json if is_json else _context.intake.protobuf)(data, arrival)
