"""Under heavy load a Kafka worker does its chores in smaller pieces."""

import pytest

from spanwatch.streams.turns import next_pause


@pytest.mark.parametrize(("load", "pause"), [(0, 2), (0.15, 2), (2, 0.5), (50, 0.25)])
def test_the_pause_follows_the_rate_within_its_bounds(load, pause):
    assert next_pause(1, load, longest=2) == pause
    assert next_pause(2, 2 * load, longest=2) == pause
