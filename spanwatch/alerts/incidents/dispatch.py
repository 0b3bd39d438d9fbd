"""Decides when an incident speaks: at once, in ever rarer updates, and at its end."""

from collections import defaultdict

from spanwatch.alerts import metrics
from spanwatch.alerts.delivery.outbox import Outbox
from spanwatch.alerts.incidents.incident import RESUME_SECONDS, Briefing, IncidentState
from spanwatch.alerts.incidents.incidents import Incidents
from spanwatch.alerts.incidents.wording import Wording, account, closing, headline
from spanwatch.alerts.message import Event
from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.text import clean
from spanwatch.control.erasures import whose_finding
from spanwatch.control.records import Incident, Silence

_FLAP_MEMORY = 6  # times `resolve_seconds`, and more for an incident that has flapped
_MOST_DOUBLINGS = 5
_LONGEST_EPISODE = 35 * 86400  # ends a fleet incident whose all-clear never comes
_BACKLOG_LULL, _BACKLOG_PATIENCE = 5, 300
_BACKLOG_ALONE = 3  # this many late incidents still get a message each
_ORDER_LAG = 1  # seconds: on Kafka a withheld kill may get here before the pause that withheld it


class Dispatch:
    def __init__(self, incidents: Incidents, outbox: Outbox, console_url: str) -> None:
        self._incidents = incidents
        self._by_key = incidents.by_key
        self._silences = incidents.silences
        self._outbox = outbox
        self._wording = Wording(console_url)
        self._silences_noted: list[Silence] | None = None
        self._backlog: tuple[float, float] | None = None  # when its first and its latest news came
        self.snapshots: dict[str, Incident] = {}
        self.paused = {""}  # the agents whose kills are paused, as alerts name them. "" is all of them

    @property
    def _settings(self) -> AlertSettings:
        return self._incidents.settings

    def start(self, now: float) -> None:
        """Pick up what was restored. Snapshots go out again, as history may have missed the last ones."""
        for incident in self._by_key.values():
            self._note_backlog(incident, now)
            self._snapshot(incident)

    def review_changed(self, now: float) -> None:
        self._note_silences()
        changed, self._incidents.changed = self._incidents.changed, {}
        for key in filter(self._by_key.__contains__, changed):
            incident = self._by_key[key]
            self._note_backlog(incident, now)
            if not incident.resolved:
                self._review(key, incident, now)
            self._publish(key, incident, now)

    def review_all(self, now: float) -> None:
        if self._backlog and now >= min(self._backlog[0] + _BACKLOG_PATIENCE, self._backlog[1] + _BACKLOG_LULL):
            self._backlog = None
            self._catch_up(now)
        for name, lines in self._incidents.quiet.digests(self._settings.digest_hour, now):
            if name in self._settings.destinations:
                shown = [line.latest for line in lines]
                self._outbox.add(name, self._wording.digest(lines, name, now), now, shown=shown)
        firing = 0
        for key, incident in list(self._by_key.items()):
            incident.set_back(now)
            if not incident.resolved:
                before = incident.muted, incident.resumed
                self._review(key, incident, now)
                firing += not incident.resolved
                if incident.resolved or (incident.muted, incident.resumed) != before:
                    self._publish(key, incident, now)
            elif now - incident.resolved > max(
                _FLAP_MEMORY * self._settings.resolve_seconds, 2 * self._quiet(incident)
            ):
                self._incidents.forget(key)
        metrics.INCIDENTS.set(firing)

    def _review(self, key: str, incident: IncidentState, now: float) -> None:
        muted = "" if incident.briefings or incident.muted else "no destination takes it"
        if (incident.paused_at or "paused" in incident.total.outcomes) and now >= incident.paused_at + _ORDER_LAG:
            incident.resumed = not self.paused if incident.merged else self.paused.isdisjoint(("", incident.agent))
        for name, briefing in incident.briefings.items():
            self._release(incident, briefing, now)
            briefing.hold_counts(incident, now)
            if briefing.news and not briefing.late:
                if silence := self._silences.over(briefing):
                    briefing.held_by, muted = silence.id, clean(f"silenced by {silence.author}: {silence.reason}")
                elif now >= briefing.due(incident, self._settings.update_seconds):
                    self._send(key, incident, name, "updated" if briefing.told else "opened", now)
            refresh = name in self._settings.destinations and self._settings.destinations[name].refresh_seconds
            if refresh and briefing.told and now >= briefing.refreshed_at + refresh:
                briefing.refreshed_at = now
                if not self._outbox.holds(name, incident.id):
                    self._send(key, incident, name, "refreshed", now)
        was_told = incident.sequence or any(briefing.told for briefing in incident.briefings.values())
        incident.muted = "" if was_told else muted or incident.muted

        over = now >= incident.active + (_LONGEST_EPISODE if incident.episodes else self._quiet(incident))
        if over and not any(briefing.late for briefing in incident.briefings.values()):
            for name in incident.briefings:
                self._say_resolved(key, incident, name, now)
            self._incidents.resolve(key, now)
        elif incident.total.latest.scope == "run":
            # The runs that wait for the digest must not keep a page open.
            for name in list(filter(self._incidents.is_quiet, incident.briefings)):
                briefing = incident.briefings[name]
                if not briefing.late and now >= (briefing.active or incident.active) + self._quiet(incident):
                    self._say_resolved(key, incident, name, now)
                    self._incidents.end_briefing(key, name)

    def _say_resolved(self, key: str, incident: IncidentState, name: str, now: float) -> None:
        """Even under a silence: whoever heard of the start must not be left with an open page."""
        briefing, to = incident.briefings[name], self._settings.destinations.get(name)
        is_one_run = briefing.latest.scope == "run" and briefing.count == 1
        if briefing.told and not (to and to.quiet and to.is_chat() and is_one_run):
            self._send(key, incident, name, "resolved", now)

    def _release(self, incident: IncidentState, briefing: Briefing, now: float) -> None:
        """What follows from the end of a silence or a pause does not wait for the next update."""
        if briefing.held_by and not self._silences.get(briefing.held_by):
            briefing.prompt(now)
        if briefing.told and briefing.told.paused and not briefing.state(incident).paused:
            briefing.prompt(now + min(RESUME_SECONDS, self._settings.update_seconds))

    def _quiet(self, incident: IncidentState) -> float:
        """How long an incident must be quiet to end. It doubles each time that the incident comes back."""
        doublings = min(incident.flaps, _MOST_DOUBLINGS) - (incident.total.latest.scope == "fleet")
        return 0.0 if doublings < 0 else self._settings.resolve_seconds * 2.0**doublings

    def _note_silences(self) -> None:
        """A silence that begins or ends changes the snapshots of the incidents that it covers."""
        if self._silences_noted is not self._silences.active:
            self._silences_noted = self._silences.active
            for key, incident in self._by_key.items():
                if incident.silenced_until != self._silenced_until(incident):
                    self._incidents.touch(key)

    def _silenced_until(self, incident: IncidentState) -> float:
        silences = [] if incident.resolved else self._silences.over_incident(incident)
        return max((silence.until for silence in silences), default=0.0)

    def _note_backlog(self, incident: IncidentState, now: float) -> None:
        if any(briefing.late for briefing in incident.briefings.values()):
            self._backlog = (self._backlog[0] if self._backlog else now, now)

    def _catch_up(self, now: float) -> None:
        late: defaultdict[str, dict[str, IncidentState]] = defaultdict(dict)
        for key, incident in self._by_key.items():
            for name, briefing in incident.briefings.items():
                if briefing.late:
                    # A fleet finding that still holds is today's news, however old.
                    if incident.episodes or self._silences.over(briefing):
                        briefing.late = False
                    else:
                        late[name][key] = incident
                    self._by_key.touch(key)
        for name, incidents in late.items():
            together = len(incidents) > _BACKLOG_ALONE
            if together and name in self._settings.destinations:
                shown = [incident.briefings[name].latest for incident in incidents.values()]
                self._outbox.add(name, self._wording.backlog(list(incidents.values()), name, now), now, shown=shown)
            for key, incident in incidents.items():
                briefing = incident.briefings[name]
                if together:
                    briefing.sequence += 1
                    incident.muted = "sent in a summary of a backlog"
                    self._publish(key, incident, now)
                else:
                    self._send(key, incident, name, "opened", now)
                briefing.news = briefing.late = False

    def _send(self, key: str, incident: IncidentState, name: str, event: Event, now: float) -> None:
        briefing = incident.briefings[name]
        if name in self._settings.destinations:
            message = self._wording.message(incident, name, event, now, self._settings)
            self._outbox.add(name, message, now, incident.crowd, [briefing.latest])
        briefing.sequence += 1
        briefing.refreshed_at = now
        if event != "refreshed":
            briefing.sent(incident, now, self._settings.update_seconds)
        self._by_key.touch(key)

    def _publish(self, key: str, incident: IncidentState, now: float) -> None:
        # History keeps the latest by time, so no two snapshots may share one.
        incident.time = max(now, incident.time + 1e-6)
        incident.silenced_until = self._silenced_until(incident)
        self._by_key.touch(key)
        self._snapshot(incident)

    def _snapshot(self, incident: IncidentState) -> None:
        self.snapshots[incident.id] = Incident(
            id=incident.id,
            agent=incident.agent,
            detector=incident.detector,
            subject=incident.subject,
            status="resolved" if incident.resolved else "firing",
            action=incident.total.action,
            severity=incident.total.severity,
            summary=incident.total.latest.summary,
            count=incident.total.count,
            opened=incident.opened,
            time=incident.time,
            trace_ids=list(dict.fromkeys([*incident.total.trace_ids, *incident.troubled])),
            muted=incident.muted,
            tool=incident.total.latest.tool,
            whose=whose_finding(incident.total.latest),
            outcomes=dict(incident.total.outcomes.items()),
            headline=headline(incident, incident.total),
            account=closing(incident) or account(incident, incident.total, bool(incident.resolved)),
            cost_usd=incident.total.spent,
            silenced_until=incident.silenced_until,
            title=incident.total.latest.title,
            finding_id=incident.total.latest.id if incident.total.latest.scope == "fleet" else "",
            chart=incident.total.latest.chart,
            new_normal=incident.new_normal and not incident.episodes,
            held_by=incident.held_by,
        )
