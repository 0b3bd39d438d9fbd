"""A checkpoint saves only the new spans of a long run, and still restores all of it."""

import asyncio
import random

import msgspec
import pytest
from msgspec.structs import replace

from spanwatch.engine import packing
from spanwatch.engine.engine import Engine
from spanwatch.engine.ledger.ledger import WINDOW
from spanwatch.settings import Settings
from spanwatch.spans.step import Step
from spanwatch.streams import checkpoint
from spanwatch.streams.checkpoint import Checkpoint
from tests.engine.test_totals import captured_traces, model


class Saver:
    def __init__(self, disk: dict[str, bytes], now: float = 0.0) -> None:
        self.disk, self.now, self.written = disk, now, 0
        self.engine = Engine(Settings(), lambda: self.now, checkpoints=True)
        self.checkpoint = Checkpoint(self.engine.state(), dict(disk), self._write, additions=True)

    async def _write(self, items) -> None:
        for key, value in items.items():
            self.written += len(value or b"")
            self.disk.pop(key, None) if value is None else self.disk.update({key: value})

    def add(self, *steps: Step) -> None:
        self.engine.take([replace(step, arrival=self.now) for step in steps])
        self.engine.advance(self.now)

        async def deliver() -> None:
            pass

        asyncio.run(self.checkpoint.save(lambda: 0, lambda: deliver))

    def runs(self) -> dict:
        """Each as it would be restored from a whole dump."""
        runs, fresh = self.engine.runs, Engine(Settings(), lambda: self.now).runs
        for key in runs.keys():  # noqa: SIM118 (not a dict)
            fresh.restore(key, runs.dump(key))
        return {key: msgspec.msgpack.decode(fresh.dump(key)) for key in fresh.keys()}  # noqa: SIM118


@pytest.mark.parametrize("room", [0, 10**6])
def test_real_runs_are_restored_whole_through_sweeps_closings_and_restarts(room, monkeypatch):
    monkeypatch.setattr(packing, "UNPACKED_SPANS", room)
    monkeypatch.setattr(checkpoint, "SWEEP_ITEMS", 1)
    monkeypatch.setattr(checkpoint, "SWEEP_AFTER_BYTES", 1000)
    rng, saver = random.Random(room), Saver({})
    traces = rng.sample(captured_traces(), 12)
    steps = [replace(step, trace_id=str(number)) for number, trace in enumerate(traces) for step in trace]
    rng.shuffle(steps)
    for step in steps:
        saver.now += rng.choice([0, 0, 3])
        saver.add(step)
        if rng.random() < 0.2:
            restored = Saver(dict(saver.disk), saver.now)
            assert restored.runs() == saver.runs()
            saver = restored if rng.random() < 0.2 else saver


def test_a_step_of_a_long_run_writes_little_and_a_trim_loses_nothing():
    calls = [model(f"{number:016x}", "root", number, number + 0.5) for number in range(2 * WINDOW + 10)]
    saver, written = Saver({}), []
    saver.add(*calls[:-20])
    whole = saver.written
    for call in calls[-20:]:
        before = saver.written
        saver.add(call)
        written.append(saver.written - before)
    assert sum(size > whole / 10 for size in written) == 1  # the trim
    assert Saver(saver.disk).runs() == saver.runs()
