"""What is kept of a trace that closed with nothing but plain spans, in case an agent's work follows, as after a 202."""

from collections import OrderedDict
from math import inf

import msgspec
from msgspec import Struct

from spanwatch.control.erasures import Erasures
from spanwatch.engine.closed import KEPT_SECONDS
from spanwatch.engine.run import RunState
from spanwatch.protocol.step import Allowance

BYTES_A_SPAN = 200  # a longer prelude counts as several spans


class Prelude(Struct, array_like=True, gc=False):
    """It has no start, since the time that a job waits in a queue must not count against its budget."""

    last_arrival: float
    dimensions: dict[str, str]
    allowance: Allowance | None
    name: str
    root_end: float | None
    failed: bool


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Prelude).decode


class Preludes:
    """Most are ordinary traffic that nothing follows, so they stay encoded, and never take the room of a closed run."""

    def __init__(self) -> None:
        # Each has the oldest first. Those without dimensions, such as health checks, make room for the others.
        self._bare: OrderedDict[str, bytes] = OrderedDict()
        self._with_dimensions: OrderedDict[str, bytes] = OrderedDict()
        self._weight = 0
        self._touched: dict[str, None] = {}

    def keep(self, run: RunState, limit: float) -> None:
        """`limit` is in spans."""
        prelude = Prelude(run.last_arrival, run.dimensions, run.allowance, run.name, run.root_end, run.failed)
        self._put(run.key, _encode(prelude), prelude)
        self._touched[run.key] = None
        while self._weight > limit:
            self._pop(next(iter(self._bare or self._with_dimensions)))

    def hand_to(self, run: RunState) -> None:
        """Let a new run begin with its trace's prelude, if there is one."""
        if run.key in self._with_dimensions or run.key in self._bare:
            prelude = _decode(self._pop(run.key))
            run.dimensions, run.allowance = prelude.dimensions, prelude.allowance
            run.name, run.root_end, run.failed = prelude.name, prelude.root_end, prelude.failed

    @property
    def due(self) -> float:
        """When the next expires."""
        oldest = (_decode(next(iter(kept.values()))) for kept in (self._bare, self._with_dimensions) if kept)
        return min((prelude.last_arrival + KEPT_SECONDS for prelude in oldest), default=inf)

    def expire(self, now: float) -> None:
        for kept in self._bare, self._with_dimensions:
            while kept and _decode(kept[oldest := next(iter(kept))]).last_arrival < now - KEPT_SECONDS:
                self._pop(oldest)

    def erase(self, erasures: Erasures) -> None:
        for key, encoded in list(self._with_dimensions.items()):
            prelude = _decode(encoded)
            if erasures.cover(prelude.dimensions, prelude.last_arrival):
                prelude.dimensions, prelude.name = erasures.hide(prelude.dimensions), ""
                self._weight -= _weight(encoded)
                self._put(key, _encode(prelude), prelude)
                self._touched[key] = None

    def _put(self, key: str, encoded: bytes, prelude: Prelude) -> None:
        (self._with_dimensions if prelude.dimensions else self._bare)[key] = encoded
        self._weight += _weight(encoded)

    def _pop(self, key: str) -> bytes:
        encoded = self._bare.pop(key, None) or self._with_dimensions.pop(key)
        self._weight -= _weight(encoded)
        self._touched[key] = None
        return encoded

    def changed(self) -> dict[str, None]:
        keys, self._touched = self._touched, {}
        return keys

    def keys(self) -> list[str]:
        return [*self._bare, *self._with_dimensions]

    def dump(self, key: str) -> bytes | None:
        return self._bare.get(key) or self._with_dimensions.get(key)

    def restore(self, key: str, value: bytes) -> None:
        self._put(key, value, _decode(value))


def _weight(encoded: bytes) -> int:
    return 1 + len(encoded) // BYTES_A_SPAN
