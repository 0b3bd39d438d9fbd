"""The records that pass between the engine, operators, alerts and history.

They are stored by field name, so a new field needs a default. Any of them may come twice, under the same id.
Times are Unix seconds on our clock.
"""

import hashlib
from typing import Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from spanwatch.detectors.finding import Action, Chart, Evidence, Severity
from spanwatch.detectors.finding import Verdict as Verdict
from spanwatch.detectors.finding import Whose as Whose

Withheld = Literal["", "shadow", "fuse", "paused", "spared", "stale"]
Verb = Literal["kill", "spare", "pause", "resume"]
Fate = Literal["stopped", "ignored", "unheard", "withdrawn", "finished"]


class Record(Struct, kw_only=True, tag_field="type", tag=str.lower):
    pass


class FindingRecord(Record, tag="finding"):
    """A finding after policy."""

    id: str
    detector: str
    scope: Literal["run", "fleet"]
    action: Action
    agent: str
    trace_id: str | None
    span_id: str | None  # the span whose arrival set it off
    summary: str
    time: float
    run_id: str = ""
    subject: str = ""
    severity: Severity = "warning"
    advice: str = ""
    tool: str = ""
    evidence: Evidence = {}
    span_ids: list[str] = []
    dimensions: dict[str, str] = {}
    cost_usd: float | None = None  # of the run so far
    tokens: int = 0
    withheld: Withheld = ""  # why a steer or a kill sent no signal
    resolved: bool = False  # the end of a fleet finding's episode
    whose: Whose = {}
    capped: bool = False  # policy lets its detector kill no such run, however long this goes on
    fleet: str = ""  # a digest that tells apart the fleets whose findings have the same subject
    since: float = 0.0  # when a fleet's trouble began, if that is known
    urgent: bool = False  # people hear of it at once, and not in the digest
    title: str = ""
    custom: bool = False  # it comes from a user's own detector
    newcomer: bool = False  # its agent has had few runs in the past week
    chart: Chart | None = None
    agents: tuple[str, ...] = ()  # those that a finding about a model affects

    def verdict(self, right: bool | None, author: str, time: float) -> Verdict:
        """None takes a verdict back."""
        return Verdict(
            finding_id=self.id,
            trace_id=self.trace_id or "",
            right=right is not False,
            withdrawn=right is None,
            author=author,
            time=time,
            detector=self.detector,
            agent=self.agent,
            action=self.action,
            subject=self.subject,
            tool=self.tool,
            evidence=self.evidence,
            whose=self.whose,
        )

    def acceptance(self, author: str, reason: str, time: float) -> Verdict:
        """The change that it tells of is the new normal. That is not about the run that set it off."""
        return replace(self.verdict(True, author, time), trace_id="", accepted=True, reason=reason)


class Recurrence(Record):
    """Tells alerts, now and then, that a run's finding still holds. History does not keep it."""

    id: str  # of the finding
    finding: FindingRecord
    time: float
    ended: bool = False  # its run has closed, and only its last cost is news


class Signal(Record):
    """Tells a running agent to change course or to stop. It has the id of its finding."""

    id: str
    action: Literal["steer", "kill"]
    trace_id: str
    run_id: str  # "" means every run of the trace
    detector: str  # "operator" for a person's kill
    reason: str
    expires: float
    agent: str = ""
    time: float = 0.0
    hint: str = ""
    author: str = ""
    session_digest: str = ""  # so that every worker can tell whether the spare of a session withdraws it
    whose: Whose | UnsetType = UNSET  # only in history, since agents hear each other's signals
    turn: float | UnsetType = UNSET  # as an order's

    @property
    def rank(self) -> float:
        return self.turn or self.time


class Receipt(Record):
    """What became of a signal. Agents say "stopped" or "steered", alerts "unheard", and the engine the rest."""

    signal_id: str
    trace_id: str
    status: Fate | Literal["steered"]
    time: float = 0.0


class Command(Record):
    """An operator's order about kills. It covers the runs that match all of its non-empty targets."""

    id: str
    verb: Verb
    author: str
    reason: str
    time: float
    until: float
    trace_id: str = ""
    run_id: str = ""
    session: str = ""
    agent: str = ""
    order_id: str = ""  # the one order that a resume lifts, if not all with its target
    turn: float | UnsetType = UNSET  # its `rank`, if the clock has been set back

    @property
    def rank(self) -> float:
        """Orders and signals came in the order of this, which never goes back."""
        return self.turn or self.time


class Silence(Record):
    """Mutes the alerts that match until it ends. A later one with the same id replaces it."""

    id: str
    author: str
    reason: str
    time: float
    until: float
    match: dict[str, str | list[str]] = {}  # for each label a pattern, or several of which one must fit
    ended_by: str = ""  # who ended it early
    end_reason: str = ""

    @property
    def ended(self) -> bool:
        return self.until <= self.time


class Resend(Record):
    """Asks for another try of a notification that failed for good, or for none of one that has failed."""

    id: str
    notification_id: str
    time: float
    author: str = ""
    destination: str = ""
    dismiss: bool = False


class Incident(Record):
    """The findings of one agent, detector and subject, at one moment."""

    id: str
    agent: str
    detector: str
    subject: str
    status: Literal["firing", "resolved"]
    action: Action
    severity: Severity
    summary: str
    count: int
    opened: float
    time: float
    trace_ids: list[str] = []
    muted: str = ""  # why no message went out, if none did
    tool: str = ""  # these two are of the finding that `summary` comes from
    whose: Whose = {}
    outcomes: dict[str, int] = {}  # how many of its runs came to each end
    headline: str = ""  # the most pressing of those, in the words of an alert's title, such as "kill ignored"
    account: str = ""  # all of them, in a sentence
    cost_usd: float | None = None
    silenced_until: float = 0.0
    title: str = ""  # of the finding that `summary` comes from, if that has one
    finding_id: str = ""  # of that finding, if it is about many runs
    chart: Chart | None = None
    new_normal: bool = False  # it has ended because its change was accepted, or has lasted a week
    held_by: str = ""  # the id of the incident that last held back its alerts


class Erasure(Record):
    """Deletes what is stored of the runs that had this value of a dimension before `time`."""

    id: str
    dimension: str
    digest: str  # of the value, so that the order itself does not keep it
    author: str
    time: float
    linked: list[str] = []  # the digests of its own sessions and traces, where orders, signals or budgets name them


class ContentRead(Record, tag="read"):
    """Someone was given a run's recording."""

    id: str
    trace_id: str
    run_id: str
    author: str
    time: float


class Judgement(Record):
    """One request to the judge. It comes as "asked", at the most that it could cost, and then with its outcome."""

    id: str
    trace_id: str
    run_id: str
    agent: str
    model: str
    status: Literal["asked", "scored", "failed"]
    time: float  # of the request
    tokens: int = 0
    cost_usd: float = 0.0
    scores: dict[str, float] = {}


def digest(dimension: str, value: str) -> str:
    """Stands for a dimension's value in an Erasure."""
    return hashlib.sha256(f"{dimension}\0{value}".encode()).hexdigest()


AnyRecord = (
    FindingRecord
    | Recurrence
    | Signal
    | Receipt
    | Command
    | Silence
    | Resend
    | Incident
    | Verdict
    | Erasure
    | ContentRead
    | Judgement
)
