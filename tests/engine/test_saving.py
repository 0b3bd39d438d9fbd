"""Checkpoints, which save only the runs that have changed, restore all of every run."""

import asyncio
import random

import msgspec
import pytest
from cramjam import snappy
from msgspec.structs import replace

from spanwatch.engine import packing
from spanwatch.engine.engine import Engine
from spanwatch.engine.ledger.ledger import WINDOW
from spanwatch.engine.run import RunState
from spanwatch.protocol.step import Step
from spanwatch.settings import Settings
from spanwatch.streams import checkpoint
from spanwatch.streams.checkpoint import Checkpoint
from spanwatch.testing import Trace
from tests.engine.test_totals import TRACE, captured_traces, model


class Saver:
    def __init__(self, disk: dict[str, bytes], now: float = 0.0) -> None:
        self.disk, self.now = disk, now
        self.engine = Engine(Settings(), lambda: self.now, checkpoints=True)
        self.checkpoint = Checkpoint(self.engine.state(), dict(disk), self._write)

    async def _write(self, items) -> None:
        for key, value in items.items():
            self.disk.pop(key, None) if value is None else self.disk.update({key: value})

    def add(self, *steps: Step) -> None:
        self.engine.take([replace(step, arrival=self.now) for step in steps])
        self.engine.advance(self.now)
        asyncio.run(self.checkpoint.save(lambda: 0))

    def runs(self) -> dict:
        """Each as it would be restored from a whole dump."""
        runs, restored = self.engine.runs, {}
        for key in runs.keys():  # noqa: SIM118 (not a dict)
            run = RunState.restore(runs.dump(key), self.engine.context, observe=None)
            facts, (ledger, _) = msgspec.msgpack.decode(run.dump())
            restored[key] = facts, ledger, {name: vars(each) for name, each in (run.detectors or {}).items()}
        return restored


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


@pytest.mark.parametrize("room", [0, 10**6])
def test_a_trim_loses_nothing(room, monkeypatch):
    monkeypatch.setattr(packing, "UNPACKED_SPANS", room)
    calls = [model(f"{number:016x}", "root", number, number + 0.5) for number in range(2 * WINDOW + 10)]
    saver = Saver({})
    saver.add(*calls[:-20])
    for call in calls[-20:]:
        saver.add(call)
    assert Saver(saver.disk).runs() == saver.runs()


def test_running_sums_are_not_counted_again_after_a_restart():
    trace, saver = Trace("spring"), Saver({})
    for number in range(1, 21):
        trace.model(input_tokens=1000 * number, output_tokens=10 * number)
    request = trace.request()
    request.resource_spans[0].scope_spans[0].scope.name = "org.springframework.boot"
    steps = saver.engine.context.intake.protobuf(request.SerializeToString(), 0.0).steps
    saver.add(*steps[:4])
    saver.add(*steps[4:18])
    restarted = Saver(saver.disk)
    restarted.add(*steps[18:])
    assert restarted.engine.runs.open[trace.trace_id].totals.tokens == 20_200


def test_a_run_that_was_saved_by_additions_opens_whole():
    """As 0.2.0 wrote them: the run's facts and detectors, and of its ledger only the new spans."""
    calls = [model(f"{number:016x}", "root", number, number + 0.5) for number in range(9)]
    saver, items = Saver({}), []
    for first in (0, 3, 6):
        saver.add(*calls[first : first + 3])
        facts, (ledger, detectors) = msgspec.msgpack.decode(saver.engine.runs.dump(TRACE))
        new = dict(list(ledger[0].items())[first:])
        items.append(("runs", TRACE, msgspec.msgpack.encode((facts, ([new], detectors))), first > 0))
    segment = b"\x01" + bytes(snappy.compress_raw(b"\x02" + msgspec.msgpack.encode(items)))
    head = b"\x01" + msgspec.msgpack.encode({"position": 0, "segments": [(1, 0, 0)]})
    assert Saver({"1/0": segment, "1/head": head}).runs() == saver.runs()
