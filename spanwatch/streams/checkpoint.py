"""Saves the state of stages together with their position in the input, all or nothing.

State goes out as a log of a few large segments, because a Kafka record for each run would cost more than detection.
A head, written last, names the segments that count. A slow sweep copies every live item forward, so that old
segments can go without a pause for a full snapshot.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from math import inf
from typing import Any

import cramjam
from msgspec import Struct

from spanwatch.common.errors import UserError
from spanwatch.common.formats import Format
from spanwatch.common.maps import SavedMap
from spanwatch.engine.stage import State
from spanwatch.migrations.baselines import with_monitor
from spanwatch.migrations.checkpoints import with_addition

SEGMENT_BYTES = 512 * 1024  # Kafka's records end at 1 MB
SWEEP_ITEMS = 200  # a checkpoint, beyond those that changed
SWEEP_AFTER_BYTES = 4 * 2**20
SWEEP_AFTER_SEGMENTS = 2000
SWEEP_AFTER_SECONDS = 3600  # so that on a quiet server too, what was deleted is gone
GENERATIONS = 1_000_000

Name = tuple[str, Any]  # an item's stage and key
Write = Callable[[dict[str, bytes | None]], Awaitable[None]]
Deliver = Callable[[], Awaitable[None]]


class SavedItem(Struct, array_like=True, omit_defaults=True, gc=False):
    stage: str
    key: Any
    value: bytes | None  # None if the item is gone
    is_addition: bool = False  # only in version 2


class Head(Struct):
    position: int  # of the last input that the state includes
    segments: list[tuple[int, int, int]]  # epoch, first and last


_HEAD: Format[Head] = Format("a checkpoint", Head)
_ITEMS: Format[list[SavedItem]] = Format("a checkpoint", list[SavedItem], version=3)


class Checkpoint:
    def __init__(
        self,
        stages: Mapping[str, State],
        saved: Mapping[str, bytes],
        write: Write,
        generation: int = 0,
        linger: int = 0,
        slice_seconds: float = inf,
    ) -> None:
        """Restores the stages from `saved`. What is obsolete is deleted `linger` saves later.

        `generation` sets apart two owners that began from the same state: the later one has the higher.
        With `slice_seconds` a save lets other work in that often while it encodes, and saves that work too.
        """
        self._stages = stages
        self._write = write
        self._linger = linger
        self._slice_seconds = slice_seconds
        self._lock = asyncio.Lock()
        self._failure: Exception | None = None
        # Each owner writes under an epoch of its own, so one that wakes from a pause cannot mix with its successor.
        heads = [_epoch(key) for key in saved if key.endswith("/head")]
        self._epoch = (max(map(_epoch, saved), default=0) // GENERATIONS + 1) * GENERATIONS + generation % GENERATIONS
        head = _HEAD.unpack(saved[f"{max(heads)}/head"]) if heads else Head(-1, [])
        self.position = head.position
        self.problem: str | None = None
        self._inherited = head.segments
        self._first = self._next = 0  # this epoch's segments that count
        self._restore(saved, head)
        self._older = list(saved)
        self._obsolete: deque[tuple[int, list[str]]] = deque()
        self._saves = self._bytes = self._swept_bytes = 0
        self._sweep: list[Name] | None = None
        self._sweep_from = 0
        self._swept_at = time.monotonic()
        self._outdated = False  # an item has changed since the last sweep began
        self._sweep_wanted = bool(saved)
        self._sweep_soon = False

    def _restore(self, saved: Mapping[str, bytes], head: Head) -> None:
        items: dict[Name, bytes] = {}
        parts: list[bytes] = []
        try:
            for epoch, first, last in head.segments:
                for number in range(first, last + 1):
                    segment = saved[f"{epoch}/{number}"]
                    parts.append(segment[1:])
                    if segment[0]:  # the last of its checkpoint
                        _gather(items, _ITEMS.unpack(bytes(cramjam.snappy.decompress_raw(b"".join(parts)))))
                        parts = []
        except (KeyError, ValueError, cramjam.DecompressionError) as error:
            raise Damaged(f"the saved state is damaged at segment {epoch}/{number}: {error!r}") from None
        for stage, key in list(items):
            value = items.pop((stage, key))
            self._stages[stage].restore(key, with_monitor(key[0], value) if stage == "fleets" else value)

    def overtaken(self, written_since: Iterable[str]) -> bool:
        """Whether a later owner has written. What an earlier one has written, on waking from a pause, is swept away."""
        epochs = {key: _epoch(key) for key in written_since}
        if strays := [key for key, epoch in epochs.items() if epoch < self._epoch]:
            self._older += strays
            self.sweep()
        return any(epoch > self._epoch for epoch in epochs.values())

    @property
    def sweeping(self) -> bool:
        return self._sweep_soon or self._sweep_wanted or self._sweep is not None or bool(self._obsolete)

    def sweep(self) -> None:
        """Rewrite everything soon, so that nothing that was deleted stays in old segments.

        It begins after the next save, because that one still names the keys of what was deleted.
        """
        self._sweep_soon = True

    async def save(self, take: Callable[[], int], deliver: Deliver | None = None) -> None:
        """The one order in which state becomes durable. The caller may release its input up to `self.position` after.

        `take` queues the output so far for `deliver`, and returns the position. A write that raises CannotSave is tried
        until it succeeds. After any other failure nothing more is saved, and the last whole checkpoint stands.
        """
        async with self._lock:
            # A save that broke off has used up changes and numbers of segments, so no later head would be true.
            if self._failure:
                raise self._failure
            self._failure = RuntimeError("an earlier save was cancelled")
            try:
                await self._save(take, deliver)
            except Exception as error:
                self._failure = error
                raise
            self._failure = None

    async def _save(self, take: Callable[[], int], deliver: Deliver | None) -> None:
        # 1. With no await in between, so that position, output and state agree.
        at, wanted = take(), self._choose()
        items = self._encode(wanted, self._slice_seconds)
        if wanted:
            # Too much for one go. Input goes on meanwhile, so a second instant counts, with what has changed by then.
            while wanted:
                await asyncio.sleep(0)
                items += self._encode(wanted, self._slice_seconds)
            at = take()
            items += self._encode(deque(self._changed()), inf)
        segments = dict(self._segments(items))
        swept = self._sweep == []
        # 2. Output first: a crash from here on repeats it, under the same ids, but never loses it.
        if deliver:
            await self._insist(deliver)
        if not items and not swept and not self._obsolete and at == self.position:
            return
        # 3. Segments count for nothing until 4. the head names them.
        if segments:
            await self._insist(lambda: self._write(dict(segments)))
        if swept:
            self._finish_sweep()
        own = [(self._epoch, self._first, self._next - 1)] * (self._next > self._first)
        head = _HEAD.pack(Head(at, [*self._inherited, *own]))
        await self._insist(lambda: self._write({f"{self._epoch}/head": head}))
        self.position = at
        self._saves += 1
        if self._obsolete and self._obsolete[0][0] + self._linger < self._saves:
            keys = self._obsolete.popleft()[1]
            await self._insist(lambda: self._write(dict.fromkeys(keys)))

    def _changed(self) -> dict[Name, None]:
        names = {(name, key): None for name, stage in self._stages.items() for key in stage.changed()}
        self._outdated |= bool(names)
        return names

    def _choose(self) -> deque[Name]:
        """What has changed, and the sweep's next items."""
        names = self._changed()
        if self._sweep is None and (
            self._sweep_wanted
            or (self._outdated and time.monotonic() > self._swept_at + SWEEP_AFTER_SECONDS)
            or self._bytes > 3 * self._swept_bytes + SWEEP_AFTER_BYTES
            or self._next - self._first > SWEEP_AFTER_SEGMENTS + self._swept_bytes // 10_000
        ):
            self._sweep = [(name, key) for name, stage in self._stages.items() for key in stage.keys()][::-1]  # noqa: SIM118
            self._sweep_from, self._sweep_wanted, self._bytes = self._next, False, 0
            self._outdated = False
        self._sweep_wanted, self._sweep_soon = self._sweep_wanted or self._sweep_soon, False
        if self._sweep:
            step = SWEEP_ITEMS + len(names)
            names |= dict.fromkeys(reversed(self._sweep[-step:]))
            del self._sweep[-step:]
        return deque(names)

    def _encode(self, wanted: deque[Name], seconds: float) -> list[SavedItem]:
        """Takes items out of `wanted` until the time is up."""
        items, deadline = [], time.monotonic() + seconds
        while wanted:
            stage, key = wanted.popleft()
            items.append(SavedItem(stage, key, self._stages[stage].dump(key)))
            if time.monotonic() > deadline:
                break
        return items

    def _segments(self, items: list[SavedItem]) -> Iterator[tuple[str, bytes]]:
        data = bytes(cramjam.snappy.compress_raw(_ITEMS.pack(items))) if items else b""
        self._bytes += len(data)
        for at in range(0, len(data), SEGMENT_BYTES):
            is_last = at + SEGMENT_BYTES >= len(data)
            yield f"{self._epoch}/{self._next}", bytes([is_last]) + data[at : at + SEGMENT_BYTES]
            self._next += 1

    def _finish_sweep(self) -> None:
        own = [f"{self._epoch}/{number}" for number in range(self._first, self._sweep_from)]
        self._obsolete.append((self._saves, self._older + own))
        self._older, self._inherited, self._first = [], [], self._sweep_from
        self._sweep, self._swept_bytes, self._swept_at = None, self._bytes, time.monotonic()

    async def _insist(self, write: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await write()
            except CannotSave as error:
                self.problem = str(error)
                await asyncio.sleep(1)
            else:
                self.problem = None
                return


def _gather(items: dict[Name, bytes], saved: list[SavedItem]) -> None:
    for item in saved:
        name = item.stage, tuple(item.key) if isinstance(item.key, list) else item.key
        earlier = items.pop(name, None)
        if (value := with_addition(earlier, item.value) if item.is_addition else item.value) is not None:
            items[name] = value


def _epoch(key: str) -> int:
    return int(key.partition("/")[0])


class Damaged(UserError):
    pass


class CannotSave(Exception):
    """A write failed in a way that may pass, such as a full disk."""


class Items(SavedMap[str, bytes]):
    """The state of a source of changes that has already encoded them."""

    def __init__(
        self, changes: Callable[[], Mapping[str, bytes | None]], restore: Callable[[str, bytes], None]
    ) -> None:
        super().__init__(bytes, bytes)
        self._changes, self._restore = changes, restore

    def changed(self) -> list[str]:
        for key, value in self._changes().items():
            if value is None and key in self:
                self.drop(key)
            elif value is not None and value != self.get(key):
                self.put(key, value)
        return super().changed()

    def restore(self, key: str, value: bytes) -> None:
        super().restore(key, value)
        self._restore(key, value)
