"""One incident's state, and what each destination has been told of it."""

from msgspec import Struct, field

from spanwatch.alerts.matching import Labels, labels_of
from spanwatch.alerts.message import Fuse, Outcome
from spanwatch.control.records import FindingRecord
from spanwatch.detectors.finding import STRENGTH, Action, Severity

SEVERITY: dict[Severity, int] = {"info": 0, "warning": 1, "critical": 2}
MANY_AGENTS, MANY_SUBJECTS = "(many agents)", "(many subjects)"
TROUBLE = ("unheard", "ignored")
_UNDECIDED = ("reported", "steered", "signalled")
_KILL_WENT_OUT = ("signalled", "stopped", "finished", "withdrawn", *TROUBLE)

RESUME_SECONDS = 5  # for which news of a resume waits, so that the kills that it sets off share its message

_LATEST_TRACES = 5
_TROUBLED_TRACES = 20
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
    digested: dict[str, tuple[str, float]] = {}  # by destination, the key and the start of the line that counts it
    urgent: bool = False
    trace_id: str = ""
    ended: bool = False  # its run has closed, so no kill can follow


class Tally(Struct, kw_only=True):
    """The sum of some cases, and the finding that stands for them."""

    latest: FindingRecord  # clipped and masked
    action: Action = "notify"
    severity: Severity = "info"
    outcomes: dict[Outcome, int] = {}
    cost_usd: float | None = None
    tokens: int = 0
    trace_ids: list[str] = []
    urgent: bool = False
    ended: dict[Outcome, int] = {}  # the part of `outcomes` whose runs have closed

    @property
    def count(self) -> int:
        return sum(self.outcomes.values())

    @property
    def spent(self) -> float | None:
        """Its cost, without the error that adding and taking away leaves."""
        return None if self.cost_usd is None else max(round(self.cost_usd, 6), 0.0)

    def has(self, outcomes: tuple[str, ...]) -> bool:
        return any(outcome in self.outcomes for outcome in outcomes)

    def going(self, outcome: Outcome) -> int:
        return self.outcomes.get(outcome, 0) - self.ended.get(outcome, 0)

    def add(self, case: Case, sign: int = 1) -> None:
        for counts in (self.outcomes, self.ended) if case.ended else (self.outcomes,):
            counts[case.outcome] = counts.get(case.outcome, 0) + sign
            if counts[case.outcome] <= 0:
                del counts[case.outcome]
        self.tokens += sign * case.tokens
        if case.cost_usd is not None:
            self.cost_usd = (self.cost_usd or 0.0) + sign * case.cost_usd

    def show(self, finding: FindingRecord) -> None:
        """Let a finding stand for the rest, unless a stronger one does."""
        if STRENGTH[finding.action] >= STRENGTH[self.latest.action]:
            self.latest = finding
        self.action = max(self.action, finding.action, key=STRENGTH.__getitem__)
        self.severity = max(self.severity, finding.severity, key=SEVERITY.__getitem__)
        self.urgent |= finding.urgent
        if finding.trace_id:
            others = [trace_id for trace_id in self.trace_ids if trace_id != finding.trace_id]
            self.trace_ids = [finding.trace_id, *others][:_LATEST_TRACES]


class Told(Struct, frozen=True):
    """What a person must hear of soon when it changes."""

    action: Action
    severity: Severity
    fuse: Fuse
    trouble: bool
    paused: bool = False
    killing: bool = False
    urgent: bool = False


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
    held_by: str = ""  # the id of a silence that keeps news from it
    prompt_at: float = 0.0  # when its news goes out whatever the gaps, because an operator's act has released it
    early_until: float = 0.0  # when its latest message would have gone, had it not gone early
    active: float = 0.0  # as the incident's, for its own runs

    def tell(self, late: bool) -> None:
        self.late = late and self.told is None and (self.late or not self.news)
        self.news = True

    def start_over(self, finding: FindingRecord) -> None:
        """Forget what a silenced finding made it show."""
        self.latest, self.trace_ids = finding, []
        if self.told is None:
            self.action, self.severity = finding.action, finding.severity

    def prompt(self, at: float) -> None:
        self.news, self.prompt_at = True, self.prompt_at or at

    def sent(self, incident: "IncidentState", now: float, gap: float) -> None:
        if self._corrects_first_message():
            self.early_until = self.sent_at + gap
        self.told, self.sent_at = self.state(incident), now
        self.news, self.held_by, self.prompt_at = False, "", 0.0
        self.messages += 1

    def hold_counts(self, incident: "IncidentState", now: float) -> None:
        """Counts that an early message would otherwise have carried wait for the next, and cause none."""
        if now < self.early_until and not self.prompt_at and self.told == self.state(incident):
            self.news = False

    def _corrects_first_message(self) -> bool:
        """That came before any kill, and now all of its runs have met their end, so waiting adds nothing."""
        before_any_kill = self.told is not None and self.told.action != "kill"
        return self.messages == 1 and before_any_kill and not self.has(_UNDECIDED)

    def state(self, incident: "IncidentState") -> Told:
        fuse = incident.fuse if self.action == "kill" else ""
        paused = "paused" in self.outcomes and not incident.resumed
        return Told(self.action, self.severity, fuse, self.has(TROUBLE), paused, self.has(_KILL_WENT_OUT), self.urgent)

    def due(self, incident: "IncidentState", gap: float) -> float:
        """When its news may go out. Gaps grow fourfold, or twofold for news that is more than a count."""
        if self.told is None:
            return 0.0
        if self.prompt_at:
            return self.prompt_at
        if self._corrects_first_message():
            return 0.0
        factor, rarest = (4, _RAREST_UPDATE) if self.told == self.state(incident) else (2, _RAREST_PRESSING_UPDATE)
        return self.sent_at + max(gap, min(gap * float(factor) ** min(self.messages - 1, 20), rarest))


class IncidentState(Struct, kw_only=True):
    """The incident of one agent, detector and subject. It is kept for a while after its end, to notice flapping."""

    id: str
    agent: str
    detector: str
    subject: str
    opened: float
    active: float  # when a finding last came, or was said to hold still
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
    paused_at: float = 0.0  # when a pause last withheld one of its kills
    resumed: bool = False  # that pause is over
    silenced_until: float = 0.0
    closing_title: str = ""  # that of the finding in `all_clear`
    sequence: int = 0  # from which a new briefing counts, so that it repeats no id of one that has ended
    troubled: dict[str, Outcome] = {}  # traces whose kill is unheard or ignored, the latest last
    new_normal: bool = False  # its all-clear says that the change has come to stay
    held_by: str = ""  # the id of the incident that last held back its alerts

    def note_trouble(self, case: Case) -> None:
        self.troubled.pop(case.trace_id, None)
        if case.trace_id and case.outcome in TROUBLE:
            self.troubled[case.trace_id] = case.outcome
        if len(self.troubled) > _TROUBLED_TRACES:
            del self.troubled[min(self.troubled, key=lambda trace_id: self.troubled[trace_id] == "ignored")]

    def labels(self) -> list[Labels]:
        """Those of each finding that stands for it somewhere."""
        return [labels_of(tally.latest) for tally in [self.total, *self.briefings.values()]]

    def set_back(self, now: float) -> None:
        """If the clock has been set back, its next message and its end must not wait for the old time."""
        self.active, self.resolved = min(self.active, now), min(self.resolved, now)
        self.paused_at = min(self.paused_at, now)
        for briefing in self.briefings.values():
            briefing.active = min(briefing.active, now)
            briefing.early_until -= max(briefing.sent_at - now, 0.0)
            briefing.sent_at, briefing.refreshed_at = min(briefing.sent_at, now), min(briefing.refreshed_at, now)
            briefing.prompt_at = min(briefing.prompt_at, now + RESUME_SECONDS)
