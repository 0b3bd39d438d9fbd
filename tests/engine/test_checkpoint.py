"""A crash at any write leaves the state of one whole checkpoint."""

import asyncio
from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwatch.common.formats import NewerFormat
from spanwatch.streams import checkpoint
from spanwatch.streams.checkpoint import Checkpoint, Items


class Crash(Exception):
    pass


class Owner:
    """Its input at position n sets or deletes a few keys, so the right state at any position is known."""

    def __init__(self, disk: dict[str, bytes], generation: int = 0, slice_seconds: float = inf) -> None:
        self.disk, self.state, self.changes, self.delivered = disk, {}, {}, -1
        self.writes_left = 10**9
        items = Items(self._take_changes, self.state.__setitem__)
        self.checkpoint = Checkpoint({"items": items}, dict(disk), self._write, generation, slice_seconds=slice_seconds)
        self.position = self.checkpoint.position

    def _take_changes(self):
        changes, self.changes = self.changes, {}
        return changes

    async def _write(self, items):
        for key, value in items.items():  # one by one, as Kafka takes them
            self.writes_left -= 1
            if self.writes_left < 0:
                raise Crash
            if key.endswith("head") and value:
                assert self.delivered == self.position, "state was saved before its output"
            self.disk.pop(key, None) if value is None else self.disk.update({key: value})

    def work(self) -> None:
        self.position += 1
        self.changes |= changes_at(self.position)
        asyncio.run(self.checkpoint.save(self.take, self.deliver))

    def take(self) -> int:
        self.taken = self.position
        return self.position

    async def deliver(self) -> None:
        self.delivered = self.taken


def changes_at(n: int) -> dict[str, bytes | None]:
    return {f"k{n * 7 % 23}": b"%d" % (n * 99991) * 3, f"k{n % 5}": b"%d" % n, f"k{(n * 3 + 11) % 23}": None}


def state_at(position: int) -> dict[str, bytes]:
    state = {}
    for n in range(position + 1):
        state |= changes_at(n)
    return {key: value for key, value in state.items() if value is not None}


@pytest.fixture(autouse=True, scope="module")
def tiny():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"SEGMENT_BYTES": 40, "SWEEP_ITEMS": 1, "SWEEP_AFTER_BYTES": 100}.items():
            patch.setattr(checkpoint, name, value)
        yield


@settings(max_examples=60)
@given(st.lists(st.integers(0, 150), min_size=1, max_size=6))
def test_a_crash_at_any_write_leaves_a_whole_checkpoint(lives):
    disk, saved = {}, -1
    for writes in lives:
        owner = Owner(disk)
        assert owner.position >= saved
        assert owner.state == state_at(owner.position)
        owner.writes_left = writes
        with pytest.raises(Crash):
            while True:
                owner.work()
        saved = owner.checkpoint.position
    assert (last := Owner(disk)).state == state_at(last.position)


class BusyOwner(Owner):
    """It encodes one item at a time, and its input goes on in between."""

    def __init__(self, disk: dict[str, bytes]) -> None:
        super().__init__(disk, slice_seconds=-1)

    def step(self) -> None:
        self.position += 1
        self.changes |= changes_at(self.position)

    async def _work(self) -> None:
        self.step()
        asyncio.get_running_loop().call_soon(self.step)
        await self.checkpoint.save(self.take, self.deliver)
        assert self.checkpoint.position == self.position

    def work(self) -> None:
        asyncio.run(self._work())


@pytest.mark.parametrize("writes", range(0, 200, 7))
def test_input_that_comes_while_a_checkpoint_is_encoded_is_saved_with_it(writes):
    owner = BusyOwner({})
    owner.writes_left = writes
    with pytest.raises(Crash):
        while True:
            owner.work()
    last = Owner(owner.disk)
    assert last.position >= owner.checkpoint.position
    assert last.state == state_at(last.position)


@pytest.mark.parametrize("writes", range(12))
def test_after_a_failed_save_no_head_names_what_was_never_written(writes):
    owner = Owner({})
    owner.work()
    owner.writes_left = writes
    with pytest.raises(Crash):
        while True:
            owner.work()
    owner.writes_left = 10**9
    with pytest.raises(Crash):
        owner.work()
    assert (last := Owner(owner.disk)).state == state_at(last.position)


def test_nothing_is_saved_after_a_save_that_was_cancelled():
    owner = Owner({})
    owner.changes = changes_at(0)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(owner.checkpoint.save(lambda: 0, asyncio.Event().wait), 0.01))
    with pytest.raises(RuntimeError, match="cancelled"):
        owner.work()
    assert not owner.disk


def test_old_segments_go():
    owner, sizes = Owner({}), []
    for _ in range(400):
        owner.work()
        sizes.append(len(owner.disk))
    assert max(sizes[200:]) <= 1.2 * max(sizes[:200])


def test_an_owner_that_wakes_from_a_pause_does_not_spoil_its_successor():
    disk = {}
    Owner(disk).work()
    paused, successor = Owner(disk, generation=4), Owner(disk, generation=5)
    for _ in range(30):
        successor.work()
    for _ in range(3):
        paused.work()
    assert paused.checkpoint.overtaken(disk)
    assert ((last := Owner(disk)).position, last.state) == (30, state_at(30))


def test_a_newer_checkpoint_is_refused():
    with pytest.raises(NewerFormat, match="format 2, from a newer spanwatch"):
        Owner({"1000000/head": b"\x02whatever"})
