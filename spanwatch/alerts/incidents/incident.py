"""One incident's state, and what each destination has been told of it."""

from msgspec import Struct, field

from spanwatch.alerts.matching import Labels, labels_of
from spanwatch.alerts.message import Fuse, Outcome
from spanwatch.detectors.finding import STRENGTH, Action, Severity
from spanwatch.records import FindingRecord

SEVERITY: dict[Severity, int] = {"info": 0, "warning": 1, "critical": 2}
TROUBLE = ("unheard", "ignored")

_LATEST_TRACES = 5
_RAREST_UPDATE = 4 * 3600
_RAREST_PRESSING_UPDATE = 300


class Case(Struct):
    """One run in an incident. It only ever moves forward, which is why a record that comes twice counts once."""

    incident_id: str
    action: Action
    outcome: Outcome
    order: float  # when it began, by which the oldest are forgotten first
    cost_usd: float | None = None
    tokens: int = 0
    late: bool = False
    silence: str = ""  # the id of the silence that covered it
    held: bool = False  # an outage explains it
    to: list[str] = []  # the destinations whose briefings count it


class Tally(Struct, kw_only=True):
    """The sum of some cases, and the finding that stands for them."""

    latest: FindingRecord  # clipped and masked
    action: Action = "notify"
    severity: Severity = "info"
    outcomes: dict[Outcome, int] = {}
    cost_usd: float | None = None
    tokens: int = 0
    trace_ids: list[str] = []

    @property
    def count(self) -> int:
        return sum(self.outcomes.values())

    def add(self, case: Case, sign: int = 1) -> None:
        self.outcomes[case.outcome] = self.outcomes.get(case.outcome, 0) + sign
        if self.outcomes[case.outcome] <= 0:
            del self.outcomes[case.outcome]
        self.tokens += sign * case.tokens
        if case.cost_usd is not None:
            self.cost_usd = (self.cost_usd or 0.0) + sign * case.cost_usd

    def show(self, finding: FindingRecord) -> None:
        """Let a finding stand for the rest, unless a stronger one does."""
        if STRENGTH[finding.action] >= STRENGTH[self.latest.action]:
            self.latest = finding
        self.action = max(self.action, finding.action, key=STRENGTH.__getitem__)
        self.severity = max(self.severity, finding.severity, key=SEVERITY.__getitem__)
        if finding.trace_id:
            others = [trace_id for trace_id in self.trace_ids if trace_id != finding.trace_id]
            self.trace_ids = [finding.trace_id, *others][:_LATEST_TRACES]


class Told(Struct, frozen=True):
    """What a person must hear of soon when it changes."""

    action: Action
    severity: Severity
    fuse: Fuse
    trouble: bool


class Briefing(Tally):
    """The part of an incident that is routed to one destination."""

    news: bool = False
    silence: str = ""  # the id of the silence that covered its latest finding
    late: bool = False  # all that it has to say is from a backlog
    told: Told | None = None
    messages: int = 0
    sent_at: float = 0.0
    refreshed_at: float = 0.0
    sequence: int = 0  # of notifications, refreshes included

    def tell(self, late: bool) -> None:
        self.late = late and self.told is None and (self.late or not self.news)
        self.news = True

    def start_over(self, finding: FindingRecord) -> None:
        """Forget what a silenced finding made it show."""
        self.latest, self.trace_ids = finding, []
        if self.told is None:
            self.action, self.severity = finding.action, finding.severity

    def state(self, fuse: Fuse) -> Told:
        trouble = any(outcome in self.outcomes for outcome in TROUBLE)
        return Told(self.action, self.severity, fuse if self.action == "kill" else "", trouble)

    def due(self, fuse: Fuse, gap: float) -> float:
        """When its news may go out. Gaps grow fourfold, or twofold for news that is more than a count."""
        if self.told is None:
            return 0.0
        factor, rarest = (4, _RAREST_UPDATE) if self.told == self.state(fuse) else (2, _RAREST_PRESSING_UPDATE)
        return self.sent_at + max(gap, min(gap * float(factor) ** min(self.messages - 1, 20), rarest))


class IncidentState(Struct, kw_only=True):
    """The incident of one agent, detector and subject. It is kept for a while after its end, to notice flapping."""

    id: str
    agent: str
    detector: str
    subject: str
    opened: float
    active: float  # when its last finding came
    total: Tally
    briefings: dict[str, Briefing] = field(default_factory=dict, name="threads")  # by destination
    episodes: dict[str, float] = {}  # the fleet findings that still hold, and their times
    fuse: Fuse = ""
    fuse_time: float = 0.0
    flaps: int = 0
    crowd: bool = False
    merged: bool = False  # it stands for agents or subjects that were too many to get an incident each
    muted: str = ""
    held_back: int = 0  # runs whose alerts this incident explains
    all_clear: str = ""
    resolved: float = 0.0
    time: float = 0.0  # of its latest snapshot

    def labels(self) -> list[Labels]:
        """Those of each finding that stands for it somewhere."""
        return [labels_of(tally.latest) for tally in (self.total, *self.briefings.values())]
