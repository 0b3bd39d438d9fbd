"""Under heavy load a Kafka worker does its chores in smaller pieces."""

import asyncio
from types import SimpleNamespace

import pytest

from spanwatch.engine.engine import Engine
from spanwatch.settings import KafkaSettings, Settings
from spanwatch.streams.kafka import cadence, outgoing
from spanwatch.streams.kafka.history import sources
from spanwatch.streams.kafka.topics import Topics
from tests.support.samples import healthy


@pytest.mark.parametrize(("steps", "pause"), [(0, 2), (300, 2), (4000, 0.5), (100_000, 0.25)])
def test_the_pause_follows_the_rate_within_its_bounds(monkeypatch, steps, pause):
    monkeypatch.setattr(cadence, "time", SimpleNamespace(monotonic=iter([10, 11, 13]).__next__))
    chore = cadence.Cadence(0.25, 2, 2000)
    assert chore.pause(steps) == pause
    assert chore.pause(2 * steps) == pause


def test_other_work_goes_on_while_records_are_decoded_for_history(monkeypatch):
    monkeypatch.setattr(sources, "TURN_SECONDS", -1)
    topics, batch, seen = Topics(KafkaSettings()), sources.HistoryInput(), []
    steps = Engine(Settings()).context.intake.protobuf(healthy().protobuf(), 1.0).steps

    async def play() -> None:
        reading = asyncio.create_task(batch.read(outgoing.steps(topics, steps, 0.0) * 3, topics, None))
        while not reading.done():
            seen.append(len(batch.steps))
            await asyncio.sleep(0)

    asyncio.run(play())
    assert batch.steps == steps * 3
    assert len(steps) in seen
