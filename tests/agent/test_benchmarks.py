"""The benchmarks run. What they measure is not judged here."""

import pytest

from benchmarks import agent, kill_latency

pytestmark = pytest.mark.slow


def test_the_librarys_cost():
    cost = agent.measure(runs=20, repeats=1)
    assert cost.background_us > 0 and cost.import_ms > 0


def test_kill_latency_under_load():
    [latency] = kill_latency.measure(kills=10, others=5, background=500)
    assert latency.kills == 10 and latency.background > 0
    assert 0 < latency.p50_ms <= latency.p99_ms <= latency.max_ms
