"""Groups findings into incidents, and counts each run once."""

import math
from collections import Counter, defaultdict
from itertools import islice

from msgspec.structs import replace

from spanwatch.alerts import metrics
from spanwatch.alerts.incidents.admission import Admission
from spanwatch.alerts.incidents.incident import TROUBLE, Briefing, Case, IncidentState, Tally
from spanwatch.alerts.incidents.outages import Outages
from spanwatch.alerts.incidents.silences import Silences
from spanwatch.alerts.incidents.tidy import tidy
from spanwatch.alerts.matching import labels_of
from spanwatch.alerts.message import Outcome
from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.store import Store, digest
from spanwatch.alerts.text import clean
from spanwatch.control.kills import Reason, came_to_nothing, transition
from spanwatch.detectors.finding import STRENGTH
from spanwatch.records import FindingRecord

MOST_INCIDENTS = 5000
MOST_SUBJECTS = 20  # firing at once, for one agent and detector
MOST_CASES = 50_000
MANY_AGENTS, MANY_SUBJECTS = "(many agents)", "(many subjects)"

_MOST_EPISODES = 1000


class Incidents:
    def __init__(self, store: Store, settings: AlertSettings, admission: Admission, silences: Silences) -> None:
        self.settings = settings
        self.by_key = store.table("incident", IncidentState)
        self.changed: dict[str, None] = {}  # keys of the incidents that need a review
        self._cases = store.table("case", Case)  # under INCIDENT/RUN
        self._cases_of: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._subjects: Counter[tuple[str, str]] = Counter()
        self._admission = admission
        self._silences = silences
        self._outages = Outages()

    def start(self) -> None:
        """Index what was restored."""
        for name in sorted(self._cases, key=lambda name: self._cases[name].order):
            if (key := name.partition("/")[0]) in self.by_key:
                self._cases_of[key][name] = None
            else:
                self._cases.drop(name)
        for key, incident in self.by_key.items():
            if not incident.resolved:
                self._subjects[incident.agent, incident.detector] += 1
                self._outages.note(key, incident)

    def add(self, finding: FindingRecord, now: float, new_kill: bool = False) -> str:
        """Count a finding, and return the name of its case. `new_kill` says that it has a signal not seen before."""
        keys = _keys(finding)
        run = (
            digest(finding.trace_id, finding.run_id)
            if finding.scope == "run" and finding.trace_id
            else digest(finding.id)
        )
        known = next((key for key in keys if f"{key}/{run}" in self._cases), None)
        old = self._cases[f"{known}/{run}"] if known else None
        if old and not (_overrules(finding, old) or (new_kill and came_to_nothing(old.outcome))):
            return f"{known}/{run}"

        shown = tidy(finding, self.settings)
        key, crowd = (known, False) if known else self._place(finding, shown, keys, now)
        incident = self.by_key.get(key)
        if incident is None or incident.resolved:
            incident = self._open(key, keys.index(key), shown, crowd, now)
        if old and old.incident_id != incident.id:
            old = None
        case = self._case(incident, old, finding, shown, now)
        self._recount(incident, old, case)
        self._remember(key, f"{key}/{run}", case)
        self._show(incident, case, shown)
        if finding.scope == "fleet" and (len(incident.episodes) < _MOST_EPISODES or keys[0] in incident.episodes):
            incident.episodes[keys[0]] = finding.time
            self._outages.note(key, incident)
        incident.active = now
        self.touch(key)
        return f"{key}/{run}"

    def settle(self, name: str, outcome: Reason) -> None:
        """Note what became of a case's kill."""
        key = name.partition("/")[0]
        if (old := self._cases.get(name)) is None or not _moves_on(old.outcome, outcome):
            return
        case, incident = self._cases.put(name, replace(old, outcome=outcome)), self.by_key[key]
        if incident.id == case.incident_id and not incident.resolved:
            self._recount(incident, old, case)
            # No outage explains why a run goes on after its kill.
            if not self._silences.get(case.silence) and (not case.held or outcome in TROUBLE):
                for destination in case.to:
                    incident.briefings[destination].tell(case.late)
            self.touch(key)

    def clear(self, finding: FindingRecord, now: float) -> None:
        """A fleet finding no longer holds."""
        keys = _keys(finding)
        for key in keys:
            if (incident := self.by_key.get(key)) and incident.episodes.get(keys[0], math.inf) <= finding.time:
                del incident.episodes[keys[0]]
                incident.active, incident.all_clear = now, clean(finding.summary, 600, self.settings.mask)
                self._outages.note(key, incident)
                self.touch(key)

    def resolve(self, key: str, now: float) -> None:
        incident = self.by_key[key]
        incident.resolved, incident.briefings, incident.episodes = now, {}, {}
        self._outages.note(key, incident)
        self._subjects[incident.agent, incident.detector] -= 1
        if not self._subjects[incident.agent, incident.detector]:
            del self._subjects[incident.agent, incident.detector]
        self.by_key.touch(key)

    def forget(self, key: str) -> None:
        self.by_key.drop(key)
        for name in self._cases_of.pop(key, ()):
            self._cases.drop(name)

    def touch(self, key: str) -> None:
        self.by_key.touch(key)
        self.changed[key] = None

    def _place(self, finding: FindingRecord, shown: FindingRecord, keys: list[str], now: float) -> tuple[str, bool]:
        """The incident for a new case: its own if there is room, else one that it shares. Also whether in a crowd."""
        own, subjects, agents = keys
        if own in self.by_key and not self.by_key[own].resolved:
            return own, False
        key = own if self._subjects[shown.agent, shown.detector] < MOST_SUBJECTS else subjects
        if key == subjects:
            metrics.LIMITS.labels("subjects").inc()
        if key in self.by_key:
            return key, False
        if len(self.by_key) >= MOST_INCIDENTS and (ended := [k for k, each in self.by_key.items() if each.resolved]):
            for old in ended[: MOST_INCIDENTS // 10]:
                self.forget(old)
        if len(self.by_key) < MOST_INCIDENTS and self._admission.admit(finding, now):
            return key, self._admission.crowded(finding, now)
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
        self._subjects[incident.agent, incident.detector] += 1
        return self.by_key.put(key, incident)

    def _case(
        self, incident: IncidentState, old: Case | None, finding: FindingRecord, shown: FindingRecord, now: float
    ) -> Case:
        labels = labels_of(finding)
        case = Case(incident.id, finding.action, outcome_of(finding), now, shown.cost_usd, shown.tokens)
        case.late = now - finding.time > self.settings.late_seconds
        case.to = list(dict.fromkeys([*(old.to if old else ()), *self.settings.route(labels)]))
        if silence := self._silences.covering(labels):
            case.silence = silence.id
        elif behind := self._outages.behind(shown, now):
            key, outage = behind
            case.held = True
            outage.held_back += not (old and old.held)
            self.by_key.touch(key)
            incident.muted = f"held back by the {outage.detector} incident of {shown.tool}"
        for destination in case.to:
            incident.briefings.setdefault(destination, Briefing(latest=shown, silence=case.silence))
        return case

    def _show(self, incident: IncidentState, case: Case, shown: FindingRecord) -> None:
        fuse = incident.fuse
        if shown.time >= incident.fuse_time and (case.outcome == "fuse" or (case.outcome == "signalled" and fuse)):
            incident.fuse, incident.fuse_time = "withholding" if case.outcome == "fuse" else "resumed", shown.time
        incident.total.show(shown)
        for briefing in map(incident.briefings.__getitem__, case.to):
            # A silenced finding must neither hide one that is not, nor bring about an update of it.
            if bool(case.silence) != bool(self._silences.over(briefing)):
                if case.silence:
                    continue
                briefing.start_over(shown)
            briefing.show(shown)
            briefing.silence = case.silence
            if not case.held or incident.fuse != fuse:
                briefing.tell(case.late)

    def _recount(self, incident: IncidentState, old: Case | None, new: Case) -> None:
        for case, sign in ((old, -1), (new, 1)):
            if case:
                for tally in (incident.total, *map(incident.briefings.__getitem__, case.to)):
                    tally.add(case, sign)

    def _remember(self, key: str, name: str, case: Case) -> None:
        self._cases.put(name, case)
        self._cases_of[key][name] = None
        if len(self._cases) > MOST_CASES:
            # The largest incident pays, so a flood leaves the others' memory alone.
            metrics.LIMITS.labels("runs").inc()
            names = max(self._cases_of.values(), key=len)
            for oldest in list(islice(names, len(names) // 20 + 1)):
                del names[oldest]
                self._cases.drop(oldest)


def _keys(finding: FindingRecord) -> list[str]:
    """A finding's own incident, the one for its agent's surplus subjects, and the one for surplus agents."""
    kind = (finding.detector, finding.scope)
    return [digest(*kind, finding.agent, finding.subject), digest(*kind, finding.agent), digest(*kind)]


def outcome_of(finding: FindingRecord) -> Outcome:
    if finding.action == "kill" and finding.scope == "run":
        return finding.withheld or "signalled"
    return "steered" if finding.action == "steer" and not finding.withheld else "reported"


def _overrules(finding: FindingRecord, case: Case) -> bool:
    """It is stronger, or its signal has now gone out."""
    if finding.action != case.action:
        return STRENGTH[finding.action] > STRENGTH[case.action]
    outcome = outcome_of(finding)
    if outcome == "steered":
        return case.outcome != "steered"
    return outcome == "signalled" and _moves_on(case.outcome, outcome)


def _moves_on(outcome: Outcome, event: Reason) -> bool:
    return outcome == "reported" or outcome == "steered" or transition(outcome, event).reason != outcome
