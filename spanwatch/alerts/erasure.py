"""Takes erased values out of the alerts stage's state. Counts stay, and so does what is in force or unsent."""

from msgspec.structs import replace

from spanwatch.alerts.delivery.outbox import Notification
from spanwatch.alerts.incidents.incident import Case, IncidentState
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
            if isinstance(item, Case) or (
                isinstance(item, TraceKills) and not any(k.found for k in item.kills.values())
            ):
                continue  # these are by far the most, and hold nobody's values
            before = table.dump(key)
            match item:
                case IncidentState():
                    _erase_incident(item, erasures)
                case Notification():
                    _erase_notification(item, erasures)
                case DigestLine():
                    item.latest = erasures.finding(item.latest)
                case TraceKills():
                    for kill in item.kills.values():
                        kill.found = kill.found and erasures.finding(kill.found)
                case Silence():
                    table[key] = erasures.silence(item)
            if table.dump(key) != before:
                table.touch(key)


def _erase_incident(incident: IncidentState, erasures: Erasures) -> None:
    for tally in (incident.total, *incident.briefings.values()):
        tally.latest = erasures.finding(tally.latest)
    latest = incident.total.latest
    if erasures.cover_any(owners := whose_finding(latest)):
        incident.muted = without_quotation(incident.muted)
        if latest.detector not in NAMING_NOBODY:
            incident.subject = erasures.subject(incident.subject, latest.tool, owners)
            incident.all_clear = incident.closing_title = ""


def _erase_notification(item: Notification, erasures: Erasures) -> None:
    before = item.message
    # One that was saved without its owners has only the dimensions that it shows.
    if not erasures.cover_any(owners := item.whose or whose(before.dimensions, item.created)):
        return
    message = item.message = replace(before, dimensions={}, details=[])
    if message.detector not in NAMING_NOBODY:
        message.summary, message.notes, message.advice, message.evidence = ERASED, [], "", {}
        message.subject = erasures.subject(message.subject, item.tool, owners)
        if message.subject != before.subject or item.titled:
            message.title = message.detector + (f" in {message.agent}" if message.agent else "")
