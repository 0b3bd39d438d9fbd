"""Lets the fleet stage count an observation once, although a run stage sends it again after a crash.

A replay need not make the same observations as the first pass: a kill may be stale by then, or an order or a
threshold may have come. So repeats are known by the record of steps that gave rise to them, and never by counting.
Only the newest such record can have come in part, and its observations are remembered one by one.
"""

import msgspec
from xxhash import xxh3_64_intdigest

from spanwatch.engine.observation import Observation
from spanwatch.migrations.checkpoints import newest_observations


def label(observations: list[Observation], offset: int) -> None:
    """Marks all that the record of steps at `offset` gave rise to."""
    alike: dict[tuple[str, str, str], int] = {}
    for number, each in enumerate(observations, 1):
        key = each.trace_id, each.detector, each.subject
        each.offset, each.number = offset, number
        each.nth = alike[key] = alike.get(key, -1) + 1


def _identity(each: Observation) -> int:
    return xxh3_64_intdigest(f"{each.trace_id}\0{each.detector}\0{each.subject}\0{each.nth}".encode())


class Repeats:
    def __init__(self) -> None:
        # For each source: the newest offset, and the identities that have come from it.
        self._newest: dict[int, tuple[int, set[int]]] = {}

    def drop(self, source: int, observations: list[Observation]) -> list[Observation]:
        """Those that are new."""
        offset, known = self._newest.get(source, (-1, set()))
        fresh = [
            each
            for each in observations
            if each.offset > offset or (each.offset == offset and _identity(each) not in known)
        ]
        if fresh:
            newest = fresh[-1].offset
            identities = {_identity(each) for each in fresh if each.offset == newest}
            self._newest[source] = newest, identities | known if newest == offset else identities
        return fresh

    def changes(self) -> dict[str, bytes]:
        return {"seen": msgspec.msgpack.encode(self._newest)}

    def restore(self, _key: str, value: bytes) -> None:
        self._newest |= newest_observations(value)
