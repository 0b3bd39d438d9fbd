"""Groups findings into incidents, and counts each run once."""

import math
from collections import Counter, defaultdict
from itertools import islice

from msgspec.structs import replace

from spanwatch.alerts import metrics
from spanwatch.alerts.incidents.admission import Admission
from spanwatch.alerts.incidents.incident import TROUBLE, Case, Group, Tally, Thread
from spanwatch.alerts.incidents.outages import Outages
from spanwatch.alerts.incidents.silences import Silences
from spanwatch.alerts.incidents.tidy import tidy
from spanwatch.alerts.matching import labels_of
from spanwatch.alerts.message import Outcome
from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.store import Store, digest
from spanwatch.alerts.text import clean
from spanwatch.detectors.finding import STRENGTH, Action
from spanwatch.records import FindingRecord

MOST_INCIDENTS = 5000
MOST_SUBJECTS = 20  # firing at once, for one agent and detector
MOST_CASES = 50_000
MANY_AGENTS, MANY_SUBJECTS = "(many agents)", "(many subjects)"

_MOST_EPISODES = 1000
_PROGRESS: dict[Outcome, int] = {"steered": 1, "signalled": 1, "unheard": 2, "ignored": 3, "stopped": 4}


class Incidents:
    def __init__(self, store: Store, settings: AlertSettings, admission: Admission, silences: Silences) -> None:
        self.settings = settings
        self.groups = store.table("incident", Group)
        self.changed: dict[str, None] = {}  # keys of the groups that need a review
        self._cases = store.table("case", Case)  # under GROUP/RUN
        self._cases_of: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._subjects: Counter[tuple[str, str]] = Counter()
        self._admission = admission
        self._silences = silences
        self._outages = Outages()

    def start(self) -> None:
        """Index what was restored."""
        for name in sorted(self._cases, key=lambda name: self._cases[name].order):
            if (key := name.partition("/")[0]) in self.groups:
                self._cases_of[key][name] = None
            else:
                self._cases.drop(name)
        for key, group in self.groups.items():
            if not group.resolved:
                self._subjects[group.agent, group.detector] += 1
                self._outages.note(key, group)

    def add(self, found: FindingRecord, now: float) -> str:
        """Count a finding, and return the name of its case."""
        keys = _keys(found)
        run = digest(found.trace_id, found.run_id) if found.scope == "run" and found.trace_id else digest(found.id)
        known = next((key for key in keys if f"{key}/{run}" in self._cases), None)
        old = self._cases[f"{known}/{run}"] if known else None
        if old and _rank(found.action, outcome_of(found)) <= _rank(old.action, old.outcome):
            return f"{known}/{run}"

        shown = tidy(found, self.settings)
        key, crowd = (known, False) if known else self._place(found, shown, keys, now)
        group = self.groups.get(key)
        if group is None or group.resolved:
            group = self._open(key, keys.index(key), shown, crowd, now)
        if old and old.incident_id != group.id:
            old = None
        case = self._case(group, old, found, shown, now)
        self._recount(group, old, case)
        self._remember(key, f"{key}/{run}", case)
        self._show(group, case, shown)
        if found.scope == "fleet" and (len(group.episodes) < _MOST_EPISODES or keys[0] in group.episodes):
            group.episodes[keys[0]] = found.time
            self._outages.note(key, group)
        group.active = now
        self.touch(key)
        return f"{key}/{run}"

    def settle(self, name: str, outcome: Outcome) -> None:
        """Note what became of a case's kill."""
        key = name.partition("/")[0]
        if (old := self._cases.get(name)) is None or _PROGRESS[outcome] <= _PROGRESS.get(old.outcome, 0):
            return
        case, group = self._cases.put(name, replace(old, outcome=outcome)), self.groups[key]
        if group.id == case.incident_id and not group.resolved:
            self._recount(group, old, case)
            # No outage explains why a run goes on after its kill.
            if not self._silences.get(case.silence) and (not case.held or outcome in TROUBLE):
                for destination in case.to:
                    group.threads[destination].tell(case.late)
            self.touch(key)

    def clear(self, found: FindingRecord, now: float) -> None:
        """A fleet finding no longer holds."""
        keys = _keys(found)
        for key in keys:
            if (group := self.groups.get(key)) and group.episodes.get(keys[0], math.inf) <= found.time:
                del group.episodes[keys[0]]
                group.active, group.all_clear = now, clean(found.summary, 600, self.settings.mask)
                self._outages.note(key, group)
                self.touch(key)

    def resolve(self, key: str, now: float) -> None:
        group = self.groups[key]
        group.resolved, group.threads, group.episodes = now, {}, {}
        self._outages.note(key, group)
        self._subjects[group.agent, group.detector] -= 1
        if not self._subjects[group.agent, group.detector]:
            del self._subjects[group.agent, group.detector]
        self.groups.touch(key)

    def forget(self, key: str) -> None:
        self.groups.drop(key)
        for name in self._cases_of.pop(key, ()):
            self._cases.drop(name)

    def touch(self, key: str) -> None:
        self.groups.touch(key)
        self.changed[key] = None

    def _place(self, found: FindingRecord, shown: FindingRecord, keys: list[str], now: float) -> tuple[str, bool]:
        """The group for a new case: its own if there is room, else one that it shares. Also whether in a crowd."""
        own, subjects, agents = keys
        if own in self.groups and not self.groups[own].resolved:
            return own, False
        key = own if self._subjects[shown.agent, shown.detector] < MOST_SUBJECTS else subjects
        if key == subjects:
            metrics.LIMITS.labels("subjects").inc()
        if key in self.groups:
            return key, False
        if len(self.groups) >= MOST_INCIDENTS and (ended := [k for k, g in self.groups.items() if g.resolved]):
            for old in ended[: MOST_INCIDENTS // 10]:
                self.forget(old)
        if len(self.groups) < MOST_INCIDENTS and self._admission.admit(found, now):
            return key, self._admission.crowded(found, now)
        metrics.LIMITS.labels("incidents").inc()
        return agents, False

    def _open(self, key: str, merged: int, shown: FindingRecord, crowd: bool, now: float) -> Group:
        before = self.groups.get(key)
        group = Group(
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
        self._subjects[group.agent, group.detector] += 1
        return self.groups.put(key, group)

    def _case(self, group: Group, old: Case | None, found: FindingRecord, shown: FindingRecord, now: float) -> Case:
        labels = labels_of(found)
        case = Case(group.id, found.action, outcome_of(found), now, shown.cost_usd, shown.tokens)
        case.late = now - found.time > self.settings.late_seconds
        case.to = list(dict.fromkeys([*(old.to if old else ()), *self.settings.route(labels)]))
        if silence := self._silences.covering(labels):
            case.silence = silence.id
        elif behind := self._outages.behind(shown, now):
            key, outage = behind
            case.held = True
            outage.held_back += not (old and old.held)
            self.groups.touch(key)
            group.muted = f"held back by the {outage.detector} incident of {shown.tool}"
        for destination in case.to:
            group.threads.setdefault(destination, Thread(latest=shown, silence=case.silence))
        return case

    def _show(self, group: Group, case: Case, shown: FindingRecord) -> None:
        fuse = group.fuse
        if shown.time >= group.fuse_time and (case.outcome == "fuse" or (case.outcome == "signalled" and fuse)):
            group.fuse, group.fuse_time = "withholding" if case.outcome == "fuse" else "resumed", shown.time
        group.total.show(shown)
        for thread in map(group.threads.__getitem__, case.to):
            # A silenced finding must neither hide one that is not, nor bring about an update of it.
            if bool(case.silence) != bool(self._silences.over(thread)):
                if case.silence:
                    continue
                thread.start_over(shown)
            thread.show(shown)
            thread.silence = case.silence
            if not case.held or group.fuse != fuse:
                thread.tell(case.late)

    def _recount(self, group: Group, old: Case | None, new: Case) -> None:
        for case, sign in ((old, -1), (new, 1)):
            if case:
                for tally in (group.total, *map(group.threads.__getitem__, case.to)):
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


def _keys(found: FindingRecord) -> list[str]:
    """A finding's own group, the one for its agent's surplus subjects, and the one for surplus agents."""
    kind = (found.detector, found.scope)
    return [digest(*kind, found.agent, found.subject), digest(*kind, found.agent), digest(*kind)]


def outcome_of(found: FindingRecord) -> Outcome:
    if found.action == "kill" and found.scope == "run":
        return found.withheld or "signalled"
    return "steered" if found.action == "steer" and not found.withheld else "reported"


def _rank(action: Action, outcome: Outcome) -> tuple[int, int]:
    return STRENGTH[action], _PROGRESS.get(outcome, 0)
