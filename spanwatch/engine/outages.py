"""The times in which the server could not hear its agents. They count towards no timer."""

from math import inf
from typing import NamedTuple

import msgspec

RETURN_SECONDS = 30.0  # the longest that an exporter waits between two tries
SET_BACK_SECONDS = 60.0  # a clock that goes back by less only makes timers that much later
MOST_OUTAGES = 100
_KEY = ""  # they are saved as one item


class Outage(NamedTuple):
    since: float
    until: float
    reach: float  # what was heard after this came all the same, as through Kafka's input topic, and is not excused

    @property
    def over(self) -> float:
        """When senders have had time to come back. They wait the longer, the longer they have failed."""
        return self.until + min(2 * (self.until - self.since), RETURN_SECONDS)


class Outages:
    def __init__(self) -> None:
        self.latest = 0.0  # the last moment at which the stage is known to have been listening
        self.over = 0.0  # that of the last outage
        self._past: list[Outage] = []
        self._changed = False

    def note(self, now: float) -> None:
        if now > self.latest:
            self.latest, self._changed = now, True

    def add(self, since: float, until: float, reach: float = inf) -> float:
        """`since` is 0 if only the stage can know it. Returns the seconds by which the clock was set back, if it was.

        An outage that goes on may be given again, with the same `since`.
        """
        since, past = since or self.latest, self._past
        if until < self.latest - SET_BACK_SECONDS:
            set_back = max(since, self.latest) - until
            self._keep([], until)
            return set_back
        if past and past[-1].since == since:
            until = max(until, past.pop().until)
        elif past:  # each worker of a cluster tells of the same outage
            since = max(since, past[-1].until)
        if 0 < since < until:
            self._keep([*past[1 - MOST_OUTAGES :], Outage(since, until, max(since, reach))], max(self.latest, until))
        return 0.0

    def _keep(self, past: list[Outage], latest: float) -> None:
        self._past, self.latest, self._changed = past, latest, True
        self.over = max((outage.over for outage in past), default=0.0)

    def deadline(self, heard: float, seconds: float) -> float:
        """When we will have listened for so many `seconds` since something was last `heard`."""
        when, excused_until = heard + seconds, heard
        for outage in self._past if heard < self.over else ():
            if heard <= min(outage.reach, outage.until) and outage.since < when:
                # It may have begun before senders were back from the last one, and no second is excused twice.
                when += max(0.0, outage.over - max(outage.since, excused_until))
                excused_until = max(excused_until, outage.over)
        return when

    def changed(self) -> list[str]:
        changed, self._changed = self._changed, False
        return [_KEY] if changed else []

    def keys(self) -> list[str]:
        return [_KEY]

    def dump(self, key: str) -> bytes:
        return msgspec.msgpack.encode((self._past, self.latest))

    def restore(self, key: str, value: bytes) -> None:
        past, latest = msgspec.msgpack.decode(value, type=tuple[list[Outage], float])
        self._keep(past, max(latest, self.latest))
        self._changed = False
