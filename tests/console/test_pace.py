import pytest

from spanwatch.streams import reading


class Clock:
    """A process whose other threads use `load` of a core."""

    def __init__(self, load):
        self.load, self.now, self.own = load, 0.0, 0.0

    def monotonic(self):
        return self.now

    def thread_time(self):
        return self.own

    def process_time(self):
        return self.own + self.load * self.now

    def sleep(self, seconds):
        self.now += seconds

    def work(self):
        self.now += 0.05
        self.own += 0.05


@pytest.mark.parametrize(("load", "share"), [(0.05, 1.0), (0.9, reading.SHARE)])
def test_endless_reading_is_held_back_only_in_a_busy_process(monkeypatch, load, share):
    monkeypatch.setattr(reading, "time", clock := Clock(load))
    pace = reading.Pace()
    for _ in range(1000):
        pace.run(clock.work)
    assert clock.own / clock.now == pytest.approx(share, rel=0.05)
