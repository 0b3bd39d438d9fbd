"""Under heavy load a Kafka worker does its chores in smaller pieces."""

from types import SimpleNamespace

import pytest

from spanwatch.streams.kafka import cadence


@pytest.mark.parametrize(("steps", "pause"), [(0, 2), (300, 2), (4000, 0.5), (100_000, 0.25)])
def test_the_pause_follows_the_rate_within_its_bounds(monkeypatch, steps, pause):
    monkeypatch.setattr(cadence, "time", SimpleNamespace(monotonic=iter([10, 11, 13]).__next__))
    chore = cadence.Cadence(0.25, 2, 2000)
    assert chore.pause(steps) == pause
    assert chore.pause(2 * steps) == pause
