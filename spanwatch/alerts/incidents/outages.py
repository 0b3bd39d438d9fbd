"""Firing fleet findings about a tool, which hold back the run alerts about the same tool."""

from spanwatch.alerts.incidents.incident import Group
from spanwatch.records import FindingRecord

_LONGEST_HOLD = 86400  # after which run alerts are news again, and a lost all-clear stops hiding them


class Outages:
    def __init__(self) -> None:
        self._by_tool: dict[tuple[str, str], dict[str, Group]] = {}

    def note(self, key: str, group: Group) -> None:
        """Call it whenever a fleet incident begins or stops to hold."""
        found = group.total.latest
        if found.scope == "fleet" and found.tool and not group.merged:
            where = found.agent, found.tool
            groups = self._by_tool.setdefault(where, {})
            groups[key] = group
            if not group.episodes:
                del groups[key]
            if not groups:
                del self._by_tool[where]

    def behind(self, found: FindingRecord, now: float) -> tuple[str, Group] | None:
        """The incident that explains a run's finding, and its key. Two agents' tools may share no more than a name."""
        if found.scope == "run":
            for agent in (found.agent, ""):
                for key, group in self._by_tool.get((agent, found.tool), {}).items():
                    if group.episodes and now - group.active < _LONGEST_HOLD:
                        return key, group
        return None
