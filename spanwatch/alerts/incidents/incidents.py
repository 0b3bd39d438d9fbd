"""Groups findings into incidents, and counts each run once."""

import math
from itertools import islice

from msgspec.structs import replace

from spanwatch.alerts import metrics
from spanwatch.alerts.incidents.admission import Admission
from spanwatch.alerts.incidents.incident import (
    MANY_AGENTS,
    MANY_SUBJECTS,
    TROUBLE,
    Briefing,
    Case,
    IncidentState,
    Tally,
)
from spanwatch.alerts.incidents.outages import HELD, Firing, outage_behind
from spanwatch.alerts.incidents.quiet import Quiet
from spanwatch.alerts.incidents.silences import Silences
from spanwatch.alerts.incidents.tidy import tidy
from spanwatch.alerts.matching import Labels, labels_of
from spanwatch.alerts.message import Outcome
from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.store import Store, digest
from spanwatch.alerts.text import clean
from spanwatch.common.maps import Index
from spanwatch.control.kills import came_to_nothing, transition
from spanwatch.control.records import FindingRecord
from spanwatch.detectors.finding import NEW_NORMAL_TITLE, STRENGTH

MOST_INCIDENTS = 5000
MOST_SUBJECTS = 20  # firing at once, for one agent and detector
MOST_CASES = 50_000

_MOST_EPISODES = 1000
_GOES_ON = "The run has gone on making calls since its kill."


class Incidents:
    def __init__(self, store: Store, settings: AlertSettings) -> None:
        self.settings = settings  # a reload replaces it
        self.by_key = store.table("incident", IncidentState)
        self.changed: dict[str, None] = {}  # keys of the incidents that need a review
        self._cases = store.table("case", Case)  # under INCIDENT/RUN
        self._cases_of = Index[str, str, None]()
        self._firing = Firing()
        self.admission = Admission()
        self.silences = Silences(store, self.clean)
        self.quiet = Quiet(store)

    def clean(self, text: str, limit: int = 200) -> str:
        """Text as alerts show it, with the user's own masks."""
        return clean(text, limit, self.settings.mask)

    def start(self) -> None:
        """Index what was restored."""
        for name in sorted(self._cases, key=lambda name: self._cases[name].order):
            if (key := _incident_key(name)) in self.by_key:
                self._cases_of.add(key, name, None)
            else:
                self._cases.drop(name)
        for key, incident in self.by_key.items():
            if not incident.resolved:
                self._firing.add(incident.agent, key, incident)

    def add(self, finding: FindingRecord, now: float, new_kill: bool = False) -> str:
        """Count a finding, and return the name of its case. `new_kill` says that it has a signal not seen before."""
        name, old = self._find(finding)
        if old and not (_overrules(finding, old) or (new_kill and came_to_nothing(old.outcome))):
            return name
        return self._count(finding, _outcome_of(finding), now)

    def recur(self, finding: FindingRecord, now: float) -> None:
        """A run's finding still holds. That is no news, unless it is urgent now or was called resolved."""
        name, old = self._find(finding)
        incident = self.by_key.get(_incident_key(name))
        is_counted = old and incident and incident.id == old.incident_id and not incident.resolved
        if old and is_counted and (old.urgent or not finding.urgent):
            self._prolong(name, old, tidy(finding, self.settings), now)
        elif not (incident and finding.time <= incident.resolved):
            finding = replace(finding, summary=finding.summary or _GOES_ON)
            if old:
                self._count(replace(finding, action=old.action), old.outcome, now)
            else:
                self._count(finding, "ignored" if _outcome_of(finding) == "signalled" else _outcome_of(finding), now)

    def end_run(self, finding: FindingRecord) -> None:
        """Note a run's end and its last cost, even in an incident that is resolved. Neither is worth a message."""
        name, old = self._find(finding)
        if old and (incident := self.by_key[_incident_key(name)]).id == old.incident_id:
            shown = tidy(finding, self.settings)
            if (case := replace(old, cost_usd=shown.cost_usd, tokens=shown.tokens, ended=True)) != old:
                self._recount(incident, name, old, case)
                self.touch(_incident_key(name))

    def settle(self, name: str, outcome: Outcome) -> None:
        """Note what became of a case's kill or hint."""
        if (old := self._cases.get(name)) is None or not _moves_on(old.outcome, outcome):
            return
        key = _incident_key(name)
        case, incident = replace(old, outcome=outcome), self.by_key[key]
        self._cases.put(name, case)
        if incident.id == case.incident_id and not incident.resolved:
            self._recount(incident, name, old, case)
            # No outage explains why a run goes on after its kill. A hint that is taken needs no message of its own.
            if outcome in TROUBLE or not (case.held or outcome == "steered"):
                self._tell(incident, case)
            self.touch(key)

    def clear(self, finding: FindingRecord, now: float) -> None:
        """A fleet finding no longer holds."""
        for each in (finding, replace(finding, fleet="")):  # an episode may have been saved without its fleet
            episode = _episode(each)
            for key in _keys(each):
                if (incident := self.by_key.get(key)) and incident.episodes.get(episode, math.inf) <= finding.time:
                    del incident.episodes[episode]
                    incident.active, incident.all_clear = now, self.clean(finding.summary, 600)
                    incident.closing_title = self.clean(finding.title)
                    incident.new_normal = finding.title.startswith(NEW_NORMAL_TITLE)
                    if finding.chart:  # it shows the recovery
                        incident.total.latest = replace(incident.total.latest, chart=tidy(finding, self.settings).chart)
                    self.touch(key)

    def resolve(self, key: str, now: float) -> None:
        incident = self.by_key[key]
        incident.resolved, incident.briefings, incident.episodes = now, {}, {}
        self._firing.remove(incident.agent, key)
        self.by_key.touch(key)

    def end_briefing(self, key: str, destination: str) -> None:
        """The runs that a destination heard of are over, although others keep the incident going."""
        incident = self.by_key[key]
        incident.sequence = max(incident.sequence, incident.briefings.pop(destination).sequence)
        for name in self._cases_of.get(key, ()):
            if destination in (case := self._cases[name]).to:
                case.to.remove(destination)
                case.urgent = False
                self._cases.touch(name)
        self.by_key.touch(key)

    def forget(self, key: str) -> None:
        self.by_key.drop(key)
        for name in self._cases_of.pop(key, ()):
            self._cases.drop(name)

    def is_quiet(self, destination: str) -> bool:
        return destination in self.settings.destinations and self.settings.destinations[destination].quiet

    def touch(self, key: str) -> None:
        self.by_key.touch(key)
        self.changed[key] = None

    def _find(self, finding: FindingRecord) -> tuple[str, Case | None]:
        """The case that a finding belongs to and its name, if there is one yet."""
        run = _run_key(finding)
        name = next((name for key in _keys(finding) if (name := f"{key}/{run}") in self._cases), "")
        return name, self._cases.get(name)

    def _count(self, finding: FindingRecord, outcome: Outcome, now: float) -> str:
        keys, shown = _keys(finding), tidy(finding, self.settings)
        name, old = self._find(finding)
        key, crowd = (_incident_key(name), False) if old else self._place(finding, shown, keys, now)
        incident = self.by_key.get(key)
        if incident is None or incident.resolved:
            incident = self._open(key, keys.index(key), shown, crowd, now)
        digested = old.digested if old else {}  # a line of the digest outlives the incident
        if old and old.incident_id != incident.id:
            old = None
        name = f"{key}/{_run_key(finding)}"
        case = Case(incident.id, finding.action, outcome, now, shown.cost_usd, shown.tokens, digested=digested)
        case.late = now - finding.time > self.settings.late_seconds
        case.to, case.trace_id = list(old.to if old else ()), finding.trace_id or ""
        case.urgent = finding.urgent or bool(old and old.urgent)
        self._route(incident, old, case, shown, labels_of(finding), now)
        self._recount(incident, name, old, case)
        self._remember(key, name)
        self._show(incident, old, case, shown)
        if finding.scope == "fleet" and (
            len(incident.episodes) < _MOST_EPISODES or _episode(finding) in incident.episodes
        ):
            incident.episodes[_episode(finding)] = finding.time
        if outcome == "paused":
            incident.paused_at, incident.resumed = now, False
        _keep_going(incident, case, now)
        self.touch(key)
        return name

    def _prolong(self, name: str, old: Case, shown: FindingRecord, now: float) -> None:
        key = _incident_key(name)
        incident = self.by_key[key]
        held = old.held and outage_behind(shown, incident.opened, old.to, self._firing, now) is not None
        case = replace(old, cost_usd=shown.cost_usd, tokens=shown.tokens, held=held, ended=False)
        self._recount(incident, name, old, case)
        for tally in _tallies(incident, case):
            if shown.summary and _run_key(tally.latest) == _run_key(shown):
                words = {name: getattr(shown, name) for name in ("title", "summary", "evidence", "chart")}
                tally.latest = replace(tally.latest, **words)
        if old.held and not held:  # the run has outlasted the outage that explained it
            self._tell(incident, case)
        _keep_going(incident, case, now)
        self.touch(key)

    def _tell(self, incident: IncidentState, case: Case) -> None:
        for briefing in map(incident.briefings.__getitem__, case.to):
            if self.silences.get(case.silence):
                briefing.held_by = case.silence
            else:
                briefing.tell(case.late)

    def _place(self, finding: FindingRecord, shown: FindingRecord, keys: list[str], now: float) -> tuple[str, bool]:
        """The incident for a new case: its own if there is room, else one that it shares. Also whether in a crowd."""
        own, subjects, agents = keys
        if own in self.by_key and not self.by_key[own].resolved:
            return own, False
        firing = sum(each.detector == shown.detector for each in self._firing.of(shown.agent))
        key = own if firing < MOST_SUBJECTS else subjects
        if key == subjects:
            metrics.LIMITS.labels("subjects").inc()
        if key in self.by_key:
            return key, False
        if len(self.by_key) >= MOST_INCIDENTS and (ended := [k for k, each in self.by_key.items() if each.resolved]):
            for old in ended[: MOST_INCIDENTS // 10]:
                self.forget(old)
        if len(self.by_key) < MOST_INCIDENTS and self.admission.admit(finding, now):
            return key, self.admission.crowded(finding, now)
        metrics.LIMITS.labels("incidents").inc()
        return agents, False

    def _open(self, key: str, merged: int, shown: FindingRecord, crowd: bool, now: float) -> IncidentState:
        before = self.by_key.get(key)
        incident = IncidentState(
            id=digest(key, shown.id, before and before.id),
            agent=MANY_AGENTS if merged == 2 else shown.agent,
            detector=shown.detector,
            subject=(shown.subject, MANY_SUBJECTS, "")[merged],
            opened=min(shown.time, now),
            active=now,
            total=Tally(latest=shown),
            flaps=before.flaps + 1 if before else 0,
            crowd=crowd,
            merged=merged > 0,
        )
        self._firing.add(incident.agent, key, incident)
        self.by_key.put(key, incident)
        return incident

    def _route(
        self, incident: IncidentState, old: Case | None, case: Case, shown: FindingRecord, labels: Labels, now: float
    ) -> None:
        """Settles who hears of a case, and what may hold that back."""
        if silence := self.silences.covering(labels):
            case.silence = silence.id
        elif behind := outage_behind(shown, incident.opened, self.settings.route(labels), self._firing, now):
            key, outage = behind
            case.held, incident.held_by = True, outage.id
            outage.held_back += shown.scope == "run" and not (old and old.held)
            self.by_key.touch(key)
            first = outage.total.latest
            incident.muted = f"{HELD} {outage.detector} incident of {first.tool or first.subject or first.agent}"
        if self.quiet.route(case, shown, labels, self.settings, now) and not (case.to or case.held):
            incident.muted = "it is about single runs, and can wait for the daily digest"
        for destination in case.to:
            new = Briefing(latest=shown, silence=case.silence, sequence=incident.sequence)
            incident.briefings.setdefault(destination, new)

    def _show(self, incident: IncidentState, old: Case | None, case: Case, shown: FindingRecord) -> None:
        fuse = incident.fuse
        if shown.time >= incident.fuse_time and (case.outcome == "fuse" or (case.outcome == "signalled" and fuse)):
            incident.fuse, incident.fuse_time = "withholding" if case.outcome == "fuse" else "resumed", shown.time
        incident.total.show(shown)
        for destination in case.to:
            briefing = incident.briefings[destination]
            # A silenced finding must neither hide one that is not, nor bring about an update of it.
            if bool(case.silence) != bool(self.silences.over(briefing)):
                if case.silence:
                    briefing.held_by = case.silence
                    continue
                briefing.start_over(shown)
            repeated = False
            if briefing.told and (shown.title or self.is_quiet(destination)):
                repeated = _adds_nothing(incident, briefing, shown, old if old and destination in old.to else None)
            briefing.show(shown)
            briefing.silence = case.silence
            if not (case.held or repeated) or incident.fuse != fuse:
                briefing.tell(case.late)

    def _recount(self, incident: IncidentState, name: str, old: Case | None, new: Case) -> None:
        self._cases.put(name, new)
        for case, sign in ((old, -1), (new, 1)):
            if case:
                for tally in _tallies(incident, case):
                    tally.add(case, sign)
        incident.note_trouble(new)

    def _remember(self, key: str, name: str) -> None:
        self._cases_of.add(key, name, None)
        if len(self._cases) > MOST_CASES:
            # The largest incident pays, so a flood leaves the others' memory alone.
            metrics.LIMITS.labels("runs").inc()
            names = max(self._cases_of.values(), key=len)
            for oldest in list(islice(names, len(names) // 20 + 1)):
                del names[oldest]
                self._cases.drop(oldest)


def _adds_nothing(incident: IncidentState, briefing: Briefing, finding: FindingRecord, known: Case | None) -> bool:
    """A fleet's trouble has come back before its incident could end, or a run that is known goes on as it did."""
    if finding.scope == "fleet":
        before = briefing.latest
        return not incident.merged and (before.title, before.severity) == (finding.title, finding.severity)
    return known is not None and finding.action != "kill" and known.urgent >= finding.urgent and not known.held


def _keep_going(incident: IncidentState, case: Case, now: float) -> None:
    incident.active = now
    for destination in case.to:
        incident.briefings[destination].active = now


def _keys(finding: FindingRecord) -> list[str]:
    """A finding's own incident, the one for its agent's surplus subjects, and the one for surplus agents."""
    kind = (finding.detector, finding.scope)
    # A fleet that belongs to someone, as a tenant's account does, is nobody else's trouble.
    owner = [finding.fleet] if finding.fleet and finding.dimensions and not finding.chart else []
    return [digest(*kind, finding.agent, finding.subject, *owner), digest(*kind, finding.agent), digest(*kind)]


def _episode(finding: FindingRecord) -> str:
    """Several fleets may share an incident, and the all-clear of one ends only its own episode."""
    return digest(finding.detector, finding.scope, finding.agent, finding.subject, *filter(None, [finding.fleet]))


def _run_key(finding: FindingRecord) -> str:
    is_of_a_run = finding.scope == "run" and finding.trace_id
    return digest(finding.trace_id, finding.run_id) if is_of_a_run else digest(finding.id)


def _incident_key(case_name: str) -> str:
    return case_name.partition("/")[0]


def _tallies(incident: IncidentState, case: Case) -> list[Tally]:
    return [incident.total, *(incident.briefings[name] for name in case.to if not incident.resolved)]


def _outcome_of(finding: FindingRecord) -> Outcome:
    if finding.action == "kill" and finding.scope == "run":
        return finding.withheld or "signalled"
    return "reported"


def _overrules(finding: FindingRecord, case: Case) -> bool:
    """It is stronger, or its signal has now gone out."""
    if finding.action != case.action:
        return STRENGTH[finding.action] > STRENGTH[case.action]
    return _outcome_of(finding) == "signalled" and _moves_on(case.outcome, "signalled")


def _moves_on(outcome: Outcome, event: Outcome) -> bool:
    if event == "reported" or event == "steered":
        return outcome == "reported"
    return outcome == "reported" or outcome == "steered" or transition(outcome, event).reason != outcome
