"""Notices when an agent that the settings name goes silent."""

from collections.abc import Collection, Iterator

from spanwatch.alerts.incidents.wording import duration
from spanwatch.alerts.store import Store, digest
from spanwatch.control.records import FindingRecord
from spanwatch.spans.patterns import fits, has_wildcard

SILENT_AGENT = "silent_agent"  # the detector that its findings name

_GRACE_SECONDS = 120  # after a start, for spans that agents or Kafka kept while we were away


class ExpectedAgents:
    def __init__(self, store: Store) -> None:
        self._heard = store.table("heard", float)
        self._silent = store.table("silent", float)
        self.listening_since = 0.0

    def heard(self, agents: Collection[str], limits: dict[str, float], now: float) -> None:
        """A pattern is heard whenever any agent that fits it is."""
        for name in limits:
            if name in agents or (has_wildcard(name) and any(fits(agent, name) for agent in agents)):
                self._heard.put(name, max(now, self._heard.get(name, now)))

    def review(self, limits: dict[str, float], now: float) -> Iterator[FindingRecord]:
        """A finding for each agent that has gone silent, and its end for each that is back or no longer expected."""
        for agent, since in list(self._silent.items()):
            if agent not in limits or self._heard.get(agent, since) > since:
                self._silent.drop(agent)
                yield _finding(agent, since, now, resolved=True)
        for agent in self._heard.keys() - limits:
            self._heard.drop(agent)
        for agent, limit in limits.items():
            if agent not in self._heard:
                self._heard.put(agent, now)
            since = self._heard[agent]
            due = max(since + limit, self.listening_since + min(limit, _GRACE_SECONDS))
            if agent not in self._silent and now > due:
                self._silent.put(agent, since)
                yield _finding(agent, since, now, resolved=False)


def _finding(agent: str, since: float, now: float, resolved: bool) -> FindingRecord:
    return FindingRecord(
        id=digest(SILENT_AGENT, agent, since),
        detector=SILENT_AGENT,
        scope="fleet",
        action="notify",
        agent=agent,
        trace_id=None,
        span_id=None,
        summary=f"No span has come from {agent} for {duration(now - since)}.",
        advice="Check that the agent is running, and that its exporter or Collector can reach spanwatch.",
        time=now,
        resolved=resolved,
    )
