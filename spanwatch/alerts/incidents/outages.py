"""Firing fleet findings about a tool, which hold back the run alerts about the same tool."""

from spanwatch.alerts.incidents.incident import IncidentState
from spanwatch.records import FindingRecord

_LONGEST_HOLD = 86400  # after which run alerts are news again, and a lost all-clear stops hiding them


class Outages:
    def __init__(self) -> None:
        self._by_tool: dict[tuple[str, str], dict[str, IncidentState]] = {}

    def note(self, key: str, incident: IncidentState) -> None:
        """Call it whenever a fleet incident begins or stops to hold."""
        finding = incident.total.latest
        if finding.scope == "fleet" and finding.tool and not incident.merged:
            where = finding.agent, finding.tool
            incidents = self._by_tool.setdefault(where, {})
            incidents[key] = incident
            if not incident.episodes:
                del incidents[key]
            if not incidents:
                del self._by_tool[where]

    def behind(self, finding: FindingRecord, now: float) -> tuple[str, IncidentState] | None:
        """The incident that explains a run's finding, and its key. Two agents' tools may share no more than a name."""
        if finding.scope == "run":
            for agent in (finding.agent, ""):
                for key, incident in self._by_tool.get((agent, finding.tool), {}).items():
                    if incident.episodes and now - incident.active < _LONGEST_HOLD:
                        return key, incident
        return None
