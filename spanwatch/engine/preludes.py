"""What is kept of a trace that closed with nothing but plain spans, in case an agent's work follows, as after a 202."""

import msgspec
from msgspec import Struct

from spanwatch.common.maps import SavedMap
from spanwatch.control.erasures import Erasures
from spanwatch.engine.kept import KEPT_SECONDS
from spanwatch.engine.outages import Outages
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


class Preludes(SavedMap[str, bytes]):
    """Most are ordinary traffic that nothing follows, so they stay encoded, and never take the room of a closed run."""

    def __init__(self, outages: Outages) -> None:
        super().__init__(
            bytes,
            bytes,
            weigh=lambda encoded: 1 + len(encoded) // BYTES_A_SPAN,
            expires=lambda encoded: outages.deadline(_decode(encoded).last_arrival, KEPT_SECONDS),
            expendable=lambda encoded: not _decode(encoded).dimensions,  # such as a health check
        )

    def keep(self, run: RunState) -> None:
        prelude = Prelude(run.last_arrival, run.dimensions, run.allowance, run.name, run.root_end, run.failed)
        self.put(run.key, _encode(prelude))

    def hand_to(self, run: RunState) -> None:
        """Let a new run begin with its trace's prelude."""
        prelude = _decode(self.take(run.key))
        run.dimensions, run.allowance = prelude.dimensions, prelude.allowance
        run.name, run.root_end, run.failed = prelude.name, prelude.root_end, prelude.failed

    def erase(self, erasures: Erasures) -> None:
        for key, encoded in list(self.items()):
            prelude = _decode(encoded)
            if key in self and erasures.cover(prelude.dimensions, prelude.last_arrival):
                prelude.dimensions, prelude.name = erasures.hide(prelude.dimensions), ""
                self.put(key, _encode(prelude))
