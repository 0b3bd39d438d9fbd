"""Takes erased values out of the alerts stage's state. Counts stay, and so does what is in force or unsent."""

from msgspec.structs import replace

from spanwatch.alerts.delivery.outbox import Notification
from spanwatch.alerts.incidents.incident import IncidentState
from spanwatch.alerts.incidents.quiet import DigestLine
from spanwatch.alerts.kills import TraceKills
from spanwatch.alerts.store import Store
from spanwatch.control.erasures import ERASED, NAMING_NOBODY, Erasures, whose, whose_finding, without_quotation
from spanwatch.control.records import Silence


def erase(store: Store, erasures: Erasures) -> None:
    """It may be called any number of times."""
    if not erasures:
        return
    for table in store.tables.values():
        for key, item in list(table.items()):
            match item:
                case IncidentState():
                    changed = _erase_incident(item, erasures)
                case Notification():
                    changed = _erase_notification(item, erasures)
                case DigestLine():
                    before, item.latest = item.latest, erasures.finding(item.latest)
                    changed = item.latest != before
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
    if erasures.cover_any(owners := whose_finding(latest)):
        words = incident.subject, incident.muted, incident.all_clear, incident.closing_title
        incident.muted = without_quotation(incident.muted)
        if latest.detector not in NAMING_NOBODY:
            incident.subject = erasures.subject(incident.subject, latest.tool, owners)
            incident.all_clear = incident.closing_title = ""
        changed |= words != (incident.subject, incident.muted, incident.all_clear, incident.closing_title)
    return changed


def _erase_notification(item: Notification, erasures: Erasures) -> bool:
    before = item.message
    # A notification of 0.1.0 has only the dimensions that it shows.
    if not erasures.cover_any(owners := item.whose or whose(before.dimensions, item.created)):
        return False
    message = item.message = replace(before, dimensions={}, details=[])
    if message.detector not in NAMING_NOBODY:
        message.summary, message.notes, message.advice, message.evidence = ERASED, [], "", {}
        message.subject = erasures.subject(message.subject, item.tool, owners)
        if message.subject != before.subject or item.titled:
            message.title = message.detector + (f" in {message.agent}" if message.agent else "")
    return message != before


def _erase_kills(trace: TraceKills, erasures: Erasures) -> bool:
    changed = False
    for kill in trace.kills.values():
        if kill.found:
            before, kill.found = kill.found, erasures.finding(kill.found)
            changed |= kill.found != before
    return changed
