"""Notifications that wait for their destination, and those that failed for good."""

import logging
import random
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from spanwatch.alerts import metrics
from spanwatch.alerts.message import Message
from spanwatch.alerts.store import Store
from spanwatch.control.erasures import whose_finding
from spanwatch.control.records import FindingRecord, Whose

log = logging.getLogger(__name__)

MOST_WAITING = 2000  # for each destination
MOST_FAILED = 2000
_LONGEST_BACKOFF = 120


class Notification(Struct):
    destination: str
    message: Message
    created: float
    order: int
    crowd: bool = False  # its incident came in a rush of them, so it lets others go first
    tries: int = 0
    next_try: float = 0.0
    error: str = ""
    failed: float = 0.0  # when it was given up
    tool: str = ""  # these two are of the findings that its message shows
    whose: Whose = {}
    overtaken: bool = False  # its destination has taken another since this one last failed
    titled: bool = False  # its title is a finding's own


class Setback(Struct):
    """A destination that has taken nothing since a notification to it last failed."""

    destination: str
    error: str
    since: float
    undelivered: int
    queued: int  # those of them that have not been tried


class Outbox:
    def __init__(self, store: Store) -> None:
        self._items = store.table("outbox", Notification)
        self.waiting: defaultdict[str, dict[str, Notification]] = defaultdict(dict)  # by destination, in order
        self.failed: dict[str, Notification] = {}
        self.unsaved: set[str] = set()
        self.delivered = False  # since the last save
        self._saving: set[str] = set()
        self._order = 0

    def start(self) -> None:
        """Index what was restored."""
        for key, item in sorted(self._items.items(), key=lambda pair: (pair[1].failed, pair[1].order)):
            (self.failed if item.failed else self.waiting[item.destination])[key] = item
            self._order = max(self._order, item.order)

    def add(
        self, destination: str, message: Message, now: float, crowd: bool = False, shown: Sequence[FindingRecord] = ()
    ) -> None:
        self._order += 1
        item = Notification(destination, message, now, self._order, crowd)
        for finding in shown:
            item.tool, item.titled = finding.tool, item.titled or bool(finding.title)
            item.whose |= {
                each: min(began, item.whose.get(each, began)) for each, began in whose_finding(finding).items()
            }
        self._enqueue(item, now)

    def holds(self, destination: str, incident_id: str) -> bool:
        return any(item.message.incident_id == incident_id for item in self.waiting[destination].values())

    def undelivered(self) -> list[Notification]:
        """Those that have failed, whether they are given up or still tried, the oldest first. Any thread may ask."""
        return sorted((item for item in list(self._items.values()) if item.error), key=lambda item: item.order)

    def setbacks(self) -> list[Setback]:
        undelivered: defaultdict[str, list[Notification]] = defaultdict(list)
        for item in sorted(self._items.values(), key=lambda item: item.order):
            undelivered[item.destination].append(item)
        setbacks = []
        for name, items in undelivered.items():
            if failing := [item for item in items if item.error and not item.overtaken]:
                since, queued = min(item.created for item in failing), sum(not item.error for item in items)
                setbacks.append(Setback(name, failing[-1].error, since, len(items), queued))
        return setbacks

    def reached(self, destination: str) -> None:
        for key, item in self._items.items():
            if item.error and not item.overtaken and item.destination == destination:
                item.overtaken = True
                self._items.touch(key)

    def saving(self) -> None:
        self._saving |= self.unsaved
        self.unsaved, self.delivered = set(), False

    def saved(self) -> None:
        self._saving = set()

    def next(self, destination: str, now: float) -> Notification | float:
        """What to send now, or else when to ask again. Only the oldest of each incident may go."""
        incidents = set()
        ready = []
        soonest = float("inf")
        for key, item in self.waiting[destination].items():
            if item.message.incident_id in incidents:
                continue
            incidents.add(item.message.incident_id)
            if key in self.unsaved or key in self._saving:
                continue
            if item.created > now:  # the clock has been set back
                item.created = item.next_try = now
            if item.next_try <= now:
                ready.append(item)
            else:
                soonest = min(soonest, item.next_try)
        # Fewest tries first, so that a message which always fails holds up no other incident.
        return min(ready, key=lambda item: (item.crowd, item.tries)) if ready else soonest

    def done(self, item: Notification) -> None:
        self.delivered = True
        self.waiting[item.destination].pop(item.message.id, None)
        self.failed.pop(item.message.id, None)
        if item.message.id in self._items:
            self._items.drop(item.message.id)

    def postpone(self, item: Notification, error: str, at_least: float, now: float) -> None:
        backoff = min(2.0 ** min(item.tries - 1, 10), _LONGEST_BACKOFF) * random.uniform(0.5, 1)
        item.error, item.overtaken, item.next_try = error, False, now + max(backoff, at_least)
        self._items.touch(item.message.id)
        metrics.DELIVERIES.labels(item.destination, "retried").inc()

    def fail(self, item: Notification, error: str, now: float) -> None:
        key = item.message.id
        if self.waiting[item.destination].pop(key, None) is None:
            return
        metrics.DELIVERIES.labels(item.destination, "failed").inc()
        if item.message.event == "refreshed":  # the next one replaces it
            self._items.drop(key)
            return
        log.error("Gave up on %s to %s: %s. `spanwatch alerts resend` tries again.", key, item.destination, error)
        item.error, item.overtaken, item.failed = error, False, now
        self.failed[key] = item
        self._items.touch(key)
        if len(self.failed) > MOST_FAILED:
            metrics.LIMITS.labels("failed_notifications").inc()
            self.done(next(iter(self.failed.values())))

    def resend(self, key: str, asked: float, now: float) -> None:
        # A request that comes twice is older than any failure that it led to.
        if (item := self.failed.get(key)) is None or asked < item.failed:
            return
        del self.failed[key]
        item.created, item.tries, item.next_try, item.failed = now, 0, 0.0, 0.0
        self._enqueue(item, now)
        queue = self.waiting[item.destination]
        self.waiting[item.destination] = dict(sorted(queue.items(), key=lambda pair: pair[1].order))

    def dismiss(self, key: str) -> None:
        if (item := self._items.get(key)) and item.error:
            self.done(item)

    def _enqueue(self, item: Notification, now: float) -> None:
        queue = self.waiting[item.destination]
        queue[item.message.id] = item
        self._items.put(item.message.id, item)
        self.unsaved.add(item.message.id)
        if len(queue) > MOST_WAITING:
            metrics.LIMITS.labels("waiting_notifications").inc()
            # What is missed least: one of a crowd, then an update, which the next message makes up for.
            victim = min(queue.values(), key=lambda other: (not other.crowd, other.message.event != "updated"))
            self.fail(victim, "the outbox was full", now)
