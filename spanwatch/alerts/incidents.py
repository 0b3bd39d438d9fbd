"""Groups findings into incidents, and counts each run once."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import islice

from msgspec.structs import replace

from spanwatch.alerts import metrics
from spanwatch.alerts.admission import Admission
from spanwatch.alerts.incident import Case, Group, Tally, Thread
from spanwatch.alerts.matching import Labels, labels_of
from spanwatch.alerts.message import Outcome
from spanwatch.alerts.records import Found
from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.store import Store, digest
from spanwatch.alerts.text import clean
from spanwatch.detectors.finding import STRENGTH

MOST_INCIDENTS = 5000
MOST_SUBJECTS = 20  # firing at once, for one agent and detector
MOST_CASES = 50_000
MANY_AGENTS, MANY_SUBJECTS = "(many agents)", "(many subjects)"

_MOST_FACTS = 12
_MOST_EPISODES = 1000
_PROGRESS: dict[Outcome, int] = {"steered": 1, "signalled": 1, "unheard": 2, "ignored": 3, "stopped": 4}


class Incidents:
    def __init__(
        self, store: Store, settings: AlertSettings, admission: Admission, silenced: Callable[[Labels], object]
    ) -> None:
        self.settings = settings
        self.groups = store.table("incident", Group)
        self.changed: dict[str, None] = {}  # keys of the groups that need a review
        self._cases = store.table("case", Case)  # under GROUP/RUN
        self._cases_of: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._subjects: Counter[tuple[str, str]] = Counter()
        self._admission = admission
        self._silenced = silenced

    def start(self) -> None:
        """Index what was restored."""
        for name in sorted(self._cases, key=lambda name: self._cases[name].order):
            if (key := name.partition("/")[0]) in self.groups:
                self._cases_of[key][name] = None
            else:
                self._cases.drop(name)
        self._subjects.update((group.agent, group.detector) for group in self.groups.values() if not group.resolved)

    def add(self, found: Found, now: float) -> str:
        """Count a finding, and return the name of its case."""
        keys = _keys(found)
        run = digest(found.trace_id, found.run_id) if found.scope == "run" and found.trace_id else digest(found.id)
        known = next((key for key in keys if f"{key}/{run}" in self._cases), None)
        old = self._cases[f"{known}/{run}"] if known else None
        outcome = _outcome(found)
        if old and (STRENGTH[found.action], _PROGRESS.get(outcome, 0)) <= _rank(old):
            return f"{known}/{run}"

        shown, labels = tidy(found, self.settings), labels_of(found)
        key, crowd = (known, False) if known else self._place(found, shown, keys, now)
        group = self.groups.get(key)
        if group is None or group.resolved:
            group = self._open(key, keys.index(key), shown, labels, crowd, now)
        name = f"{key}/{run}"
        if found.scope == "fleet" and keys[0] in group.episodes and old is None:
            old = self._cases.get(self._episode(key, group))  # an escalation, not one more time
        if old and old.incident_id != group.id:
            old = None

        routed = self.settings.route(labels)
        late = now - found.time > self.settings.late_seconds
        to = list(dict.fromkeys([*(old.to if old else ()), *routed]))
        case = Case(group.id, found.action, outcome, now, shown.cost_usd, shown.tokens, late, to)
        for destination in routed:
            group.threads.setdefault(destination, Thread(latest=shown, labels=labels))
        self._recount(group, old, case)
        self._remember(key, name, case)

        group.total.show(shown, labels)
        silenced = self._silenced(labels)
        for thread in map(group.threads.__getitem__, to):
            # A silenced finding must neither hide one that is not, nor bring about an update of it.
            if bool(silenced) != bool(self._silenced(thread.labels)):
                if silenced:
                    continue
                thread.latest = shown
            thread.show(shown, labels)
            _tell(thread, late)
        if found.scope == "fleet" and (len(group.episodes) < _MOST_EPISODES or keys[0] in group.episodes):
            group.episodes[keys[0]] = found.time
        if found.time >= group.fuse_time and (outcome == "fuse" or (outcome == "signalled" and group.fuse)):
            group.fuse, group.fuse_time = "withholding" if outcome == "fuse" else "resumed", found.time
        group.active = now
        self.touch(key)
        return name

    def settle(self, name: str, outcome: Outcome) -> None:
        """Note what became of a case's kill."""
        key = name.partition("/")[0]
        if (old := self._cases.get(name)) is None or _PROGRESS[outcome] <= _PROGRESS.get(old.outcome, 0):
            return
        case, group = self._cases.put(name, replace(old, outcome=outcome)), self.groups[key]
        if group.id == case.incident_id and not group.resolved:
            self._recount(group, old, case)
            for destination in case.to:
                _tell(group.threads[destination], case.late)
            self.touch(key)

    def clear(self, found: Found, now: float) -> None:
        """A fleet finding no longer holds."""
        keys = _keys(found)
        for key in keys:
            if (group := self.groups.get(key)) and group.episodes.get(keys[0], math.inf) <= found.time:
                del group.episodes[keys[0]]
                group.active = now
                self.touch(key)

    def resolve(self, key: str, now: float) -> None:
        group = self.groups[key]
        group.resolved, group.threads, group.episodes = now, {}, {}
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

    def _place(self, found: Found, shown: Found, keys: list[str], now: float) -> tuple[str, bool]:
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

    def _open(self, key: str, merged: int, shown: Found, labels: Labels, crowd: bool, now: float) -> Group:
        before = self.groups.get(key)
        group = Group(
            id=digest(key, shown.id, before and before.id),
            agent=MANY_AGENTS if merged == 2 else shown.agent,
            detector=shown.detector,
            subject=(shown.subject, MANY_SUBJECTS, "")[merged],
            opened=min(shown.time, now),
            active=now,
            total=Tally(latest=shown, labels=labels),
            flaps=before.flaps + 1 if before else 0,
            crowd=crowd,
            merged=merged > 0,
        )
        self._subjects[group.agent, group.detector] += 1
        return self.groups.put(key, group)

    def _episode(self, key: str, group: Group) -> str:
        return "" if group.merged else next(reversed(self._cases_of[key]), "")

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


def tidy(found: Found, settings: AlertSettings) -> Found:
    """A finding of bounded size that is safe to keep and to send."""

    def text(value: str, limit: int = 200) -> str:
        return clean(value, limit, settings.mask)

    def fact(value: bool | int | float | str | None) -> bool | int | float | str | None:
        return text(value) if isinstance(value, str) else value

    return replace(
        found,
        agent=text(found.agent),
        detector=clean(found.detector, 100),
        subject=text(found.subject),
        tool=text(found.tool),
        summary=text(found.summary, 600),
        advice=text(found.advice, 600),
        run_id=clean(found.run_id, 100),
        span_ids=[],
        evidence={text(name, 60): fact(value) for name, value in islice(found.evidence.items(), _MOST_FACTS)},
        dimensions={text(name, 60): text(value) for name, value in islice(found.dimensions.items(), _MOST_FACTS)},
        cost_usd=found.cost_usd if found.cost_usd is not None and 0 <= found.cost_usd < 1e12 else None,
    )


def _keys(found: Found) -> list[str]:
    """A finding's own group, the one for its agent's surplus subjects, and the one for surplus agents."""
    kind = (found.detector, found.scope)
    return [digest(*kind, found.agent, found.subject), digest(*kind, found.agent), digest(*kind)]


def _outcome(found: Found) -> Outcome:
    if found.action == "kill" and found.trace_id:
        return found.withheld or "signalled"
    return "steered" if found.action == "steer" and not found.withheld else "reported"


def _rank(case: Case) -> tuple[int, int]:
    return STRENGTH[case.action], _PROGRESS.get(case.outcome, 0)


def _tell(thread: Thread, late: bool) -> None:
    thread.late = late and thread.told is None and (thread.late or not thread.news)
    thread.news = True
