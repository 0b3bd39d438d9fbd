"""Decides when an incident speaks: at once, in ever rarer updates, and at its end."""

from collections import defaultdict

from spanwatch.alerts import metrics
from spanwatch.alerts.delivery.outbox import Outbox
from spanwatch.alerts.incidents.incident import Group, Thread
from spanwatch.alerts.incidents.incidents import Incidents
from spanwatch.alerts.incidents.silences import Silences
from spanwatch.alerts.incidents.wording import Wording
from spanwatch.alerts.message import Event
from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.text import clean
from spanwatch.records import Incident

_FLAP_MEMORY = 6  # times `resolve_seconds`, and more for an incident that has flapped
_MOST_DOUBLINGS = 5
_LONGEST_EPISODE = 35 * 86400  # ends a fleet incident whose all-clear never comes
_BACKLOG_LULL, _BACKLOG_PATIENCE = 5, 300
_BACKLOG_ALONE = 3  # this many late incidents still get a message each


class Dispatch:
    def __init__(
        self, incidents: Incidents, silences: Silences, outbox: Outbox, settings: AlertSettings, console_url: str
    ) -> None:
        self._incidents = incidents
        self._groups = incidents.groups
        self._silences = silences
        self._outbox = outbox
        self._console_url = console_url
        self._backlog: tuple[float, float] | None = None  # when its first and its latest news came
        self.snapshots: dict[str, Incident] = {}
        self.configure(settings)

    def configure(self, settings: AlertSettings) -> None:
        self._settings = settings
        self._destinations = settings.all_destinations()
        self._wording = Wording(self._console_url, settings.trace_url)

    def start(self, now: float) -> None:
        """Pick up what was restored. Snapshots go out again, as history may have missed the last ones."""
        for group in self._groups.values():
            self._note_backlog(group, now)
            self._snapshot(group)

    def review_changed(self, now: float) -> None:
        changed, self._incidents.changed = self._incidents.changed, {}
        for key in filter(self._groups.__contains__, changed):
            group = self._groups[key]
            self._note_backlog(group, now)
            if not group.resolved:
                self._review(key, group, now)
            self._publish(key, group, now)

    def review_all(self, now: float) -> None:
        if self._backlog and now >= min(self._backlog[0] + _BACKLOG_PATIENCE, self._backlog[1] + _BACKLOG_LULL):
            self._backlog = None
            self._catch_up(now)
        firing = 0
        for key, group in list(self._groups.items()):
            if not group.resolved:
                muted = group.muted
                self._review(key, group, now)
                firing += not group.resolved
                if group.resolved or group.muted != muted:
                    self._publish(key, group, now)
            elif now - group.resolved > max(_FLAP_MEMORY * self._settings.resolve_seconds, 2 * self._quiet(group)):
                self._incidents.forget(key)
        metrics.INCIDENTS.set(firing)

    def _review(self, key: str, group: Group, now: float) -> None:
        muted = "" if group.threads else "no destination takes it"
        for name, thread in group.threads.items():
            if thread.news and not thread.late:
                reason = self._silenced(thread)
                muted = reason or muted
                if not reason and now >= thread.due(group.fuse, self._settings.update_seconds):
                    self._send(key, group, name, "updated" if thread.told else "opened", now)
            refresh = name in self._destinations and self._destinations[name].refresh_seconds
            if refresh and thread.told and now >= thread.refreshed_at + refresh:
                thread.refreshed_at = now
                if not self._outbox.holds(name, group.id):
                    self._send(key, group, name, "refreshed", now)
        group.muted = "" if any(thread.told for thread in group.threads.values()) else muted or group.muted

        over = now >= group.active + (_LONGEST_EPISODE if group.episodes else self._quiet(group))
        if over and not any(thread.late for thread in group.threads.values()):
            # Even under a silence: whoever heard of the start must not be left with an open page.
            for name in [name for name, thread in group.threads.items() if thread.told]:
                self._send(key, group, name, "resolved", now)
            self._incidents.resolve(key, now)

    def _quiet(self, group: Group) -> float:
        """How long an incident must be quiet to end. It doubles each time that the incident comes back."""
        doublings = min(group.flaps, _MOST_DOUBLINGS) - (group.total.latest.scope == "fleet")
        return 0.0 if doublings < 0 else self._settings.resolve_seconds * 2.0**doublings

    def _silenced(self, thread: Thread) -> str:
        silence = self._silences.over(thread)
        return clean(f"silenced by {silence.author}: {silence.reason}") if silence else ""

    def _note_backlog(self, group: Group, now: float) -> None:
        if any(thread.late for thread in group.threads.values()):
            self._backlog = (self._backlog[0] if self._backlog else now, now)

    def _catch_up(self, now: float) -> None:
        late: defaultdict[str, dict[str, Group]] = defaultdict(dict)
        for key, group in self._groups.items():
            for name, thread in group.threads.items():
                if thread.late:
                    # A fleet finding that still holds is today's news, however old.
                    if group.episodes or self._silenced(thread):
                        thread.late = False
                    else:
                        late[name][key] = group
                    self._groups.touch(key)
        for name, groups in late.items():
            together = len(groups) > _BACKLOG_ALONE
            if together and name in self._destinations:
                self._outbox.add(name, self._wording.backlog(list(groups.values()), name, now), now)
            for key, group in groups.items():
                thread = group.threads[name]
                if together:
                    thread.sequence += 1
                    group.muted = "sent in a summary of a backlog"
                    self._publish(key, group, now)
                else:
                    self._send(key, group, name, "opened", now)
                thread.news = thread.late = False

    def _send(self, key: str, group: Group, name: str, event: Event, now: float) -> None:
        thread = group.threads[name]
        if name in self._destinations:
            self._outbox.add(name, self._wording.message(group, name, event, now), now, group.crowd)
        thread.sequence += 1
        thread.refreshed_at = now
        if event != "refreshed":
            thread.news, thread.told, thread.sent_at = False, thread.state(group.fuse), now
            thread.messages += 1
        self._groups.touch(key)

    def _publish(self, key: str, group: Group, now: float) -> None:
        # History keeps the latest by time, so no two snapshots may share one.
        group.time = max(now, group.time + 1e-6)
        self._groups.touch(key)
        self._snapshot(group)

    def _snapshot(self, group: Group) -> None:
        self.snapshots[group.id] = Incident(
            id=group.id,
            agent=group.agent,
            detector=group.detector,
            subject=group.subject,
            status="resolved" if group.resolved else "firing",
            action=group.total.action,
            severity=group.total.severity,
            summary=group.total.latest.summary,
            count=group.total.count,
            opened=group.opened,
            time=group.time,
            trace_ids=group.total.trace_ids,
            muted=group.muted,
        )
