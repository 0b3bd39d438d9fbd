"""Fleet incidents that explain other findings, and hold back their alerts: one cause is one incident."""

from collections.abc import Collection

from spanwatch.alerts.incidents.incident import IncidentState
from spanwatch.common.maps import Index
from spanwatch.control.records import FindingRecord

Firing = Index[str, str, IncidentState]  # by agent, and then by key

HELD = "held back by the"  # begins the reason for which an incident is muted

_LONGEST_HOLD = 86400  # after which alerts are news again, and a lost all-clear stops hiding them
# Two changes began together if they are this close, in seconds. One that took long to find has a vaguer start.
_TOGETHER, _VAGUEST = 3600, 6 * 3600


def outage_behind(
    finding: FindingRecord, found: float, destinations: Collection[str], firing: Firing, now: float
) -> tuple[str, IncidentState] | None:
    """The incident that explains a finding, and its key. Two agents' tools may share no more than a name."""
    for agent in (finding.agent, ""):
        for key, incident in firing.get(agent, {}).items():
            if incident.merged or not incident.episodes or now - incident.active >= _LONGEST_HOLD:
                continue
            if finding.scope == "run":
                if finding.tool and finding.tool == incident.total.latest.tool:
                    return key, incident
            elif _is_told_to(incident, destinations) and _explains(incident, finding, found):
                return key, incident
    return None


def _is_told_to(incident: IncidentState, destinations: Collection[str]) -> bool:
    return not incident.muted.startswith(HELD) and all(name in incident.briefings for name in destinations)


def _explains(incident: IncidentState, change: FindingRecord, found: float) -> bool:
    """Whether a change has the incident's cause, or else began with it and names no other."""
    first = incident.total.latest
    if not (change.agent and change.chart and change.since and first.chart and first.since) or change.id == first.id:
        return False
    causes, known = _causes(change), _causes(first)
    if change.tool and change.tool == first.tool and change.detector != first.detector:
        return True
    if any(name not in ("model", "tool") for name, _ in causes & known):  # the same release or tenant
        return True
    slack = min(max(found - change.since, _TOGETHER), _VAGUEST)
    together = min(abs(change.since - first.since), found - incident.opened) < slack
    return together and causes <= known and change.agent in (first.agent, *first.agents)


def _causes(finding: FindingRecord) -> set[tuple[str, str]]:
    return {*finding.dimensions.items(), *([("tool", finding.tool)] if finding.tool else [])}
