"""Takes erased values out of the alerts stage's state. Counts stay, and so does what is in force or unsent."""

from msgspec.structs import replace

from spanwatch.alerts.delivery.outbox import Notification
from spanwatch.alerts.incidents.incident import IncidentState
from spanwatch.alerts.kills import TraceKills
from spanwatch.alerts.store import Store
from spanwatch.control.erasures import ERASED, Erasures, whose, whose_finding
from spanwatch.records import Silence


def erase(store: Store, erasures: Erasures) -> None:
    """It may be called any number of times."""
    if not erasures:
        return
    for table in store.tables():
        for key, item in list(table.items()):
            match item:
                case IncidentState():
                    changed = _erase_incident(item, erasures)
                case Notification():
                    changed = _erase_notification(item, erasures)
                case TraceKills():
                    changed = _erase_kills(item, erasures)
                case Silence():
                    table[key] = erasures.silence(item)
                    changed = table[key] != item
                case _:
                    changed = False
            if changed:
                table.touch(key)


def _erase_incident(incident: IncidentState, erasures: Erasures) -> bool:
    changed = False
    for tally in (incident.total, *incident.briefings.values()):
        before, tally.latest = tally.latest, erasures.finding(tally.latest)
        changed |= tally.latest != before
    latest = incident.total.latest
    if changed and erasures.cover_any(owners := whose_finding(latest)):
        incident.subject = erasures.subject(incident.subject, latest.tool, owners)
        incident.muted, incident.all_clear = incident.muted and ERASED, ""  # the first may quote a silence
    return changed


def _erase_notification(item: Notification, erasures: Erasures) -> bool:
    message = item.message
    owners = item.whose or whose(message.dimensions, item.created)
    if not erasures.cover_any(owners) or message.summary == ERASED:
        return False
    subject = erasures.subject(message.subject, item.tool, owners)
    item.message = replace(
        message,
        title=message.title if subject == message.subject else f"{message.detector} in {message.agent or 'any agent'}",
        subject=subject,
        summary=ERASED,
        notes=[],
        advice="",
        evidence={},
        dimensions={},
    )
    return True


def _erase_kills(trace: TraceKills, erasures: Erasures) -> bool:
    changed = False
    for kill in trace.kills.values():
        if kill.found:
            before, kill.found = kill.found, erasures.finding(kill.found)
            changed |= kill.found != before
    return changed
