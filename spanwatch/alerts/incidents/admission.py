"""Limits how fast incidents open, so that a flood of made-up agent names cannot drown the real agents."""

from collections import defaultdict
from collections.abc import Iterable

from spanwatch.alerts.pace import Bucket
from spanwatch.common.maps import BoundedMap
from spanwatch.control.records import FindingRecord

BURST = 100  # new incidents of one detector; after that, one every ten seconds
_PER_SECOND = 0.1
_CROWD = 10
_KNOWN_AFTER_SECONDS = 60
_MOST_AGENTS = 10_000


class Admission:
    """Agents that have been heard for a while have their own allowance, apart from newcomers'."""

    def __init__(self) -> None:
        self._new = BoundedMap[str, float](_MOST_AGENTS)  # when each was first heard
        self._known = BoundedMap[str, float](_MOST_AGENTS)
        self._buckets: defaultdict[tuple[str, bool], Bucket] = defaultdict(lambda: Bucket(BURST, _PER_SECOND))

    def heard(self, agents: Iterable[str], now: float) -> None:
        for agent in agents:
            if agent in self._known:
                self._known.move_to_end(agent)
            elif agent not in self._new:
                self._new.put(agent, now)
            elif now - self._new[agent] >= _KNOWN_AFTER_SECONDS:
                self._known.put(agent, self._new.take(agent))

    def admit(self, finding: FindingRecord, now: float) -> bool:
        return self._bucket(finding).take(now)

    def crowded(self, finding: FindingRecord, now: float) -> bool:
        return self._bucket(finding).used(now) > _CROWD

    def _bucket(self, finding: FindingRecord) -> Bucket:
        return self._buckets[finding.detector, finding.agent in self._known]
