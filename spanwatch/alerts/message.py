"""What a destination is given. As JSON it is the webhook's body, which message.v1.schema.json describes."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from spanwatch.alerts.text import inert
from spanwatch.control.kills import Reason
from spanwatch.detectors.finding import Action, Evidence, Severity
from spanwatch.figures import money

Event = Literal["opened", "updated", "refreshed", "resolved", "backlog", "test"]
Fuse = Literal["", "withholding", "resumed"]
Outcome = Literal["reported", "steered", Reason]

_LINK_LABELS = {"run": "Open the run", "trace": "Open the trace", "incident": "Open the incident", "console": "Console"}


class Message(Struct, kw_only=True):
    """All of its text is already clipped and masked."""

    version: int = 1
    id: str  # the same on every try
    incident_id: str
    event: Event
    status: Literal["firing", "resolved"]
    title: str
    summary: str
    notes: list[str] = []  # sentences: what became of the runs, the fuse, and so on
    advice: str = ""
    agent: str
    detector: str
    subject: str = ""
    scope: Literal["run", "fleet"] = "run"
    severity: Severity
    previous_severity: Severity | None = None  # of the message before, if it has risen since
    action: Action
    count: int
    outcomes: dict[Outcome, int] = {}
    fuse: Fuse = ""
    trace_ids: list[str] = []
    evidence: Evidence = {}
    dimensions: dict[str, str] = {}
    cost_usd: float | None = None  # of all its runs, each at its latest finding
    tokens: int = 0
    links: dict[str, str] = {}
    opened_at: datetime
    timestamp: datetime

    def story(self) -> list[str]:
        """What happened, a sentence or two a line."""
        return [self.summary, *self.notes]

    def details(self) -> list[tuple[str, str]]:
        """Cost, evidence and dimensions, as names and values for people."""
        details = []
        runs = f" ({self.count:,} runs)" if self.scope == "run" and self.count > 1 else ""
        evidence = dict(self.evidence)
        if self.cost_usd is not None:
            details.append((f"Cost so far{runs}", money(self.cost_usd)))
            evidence.pop("cost_usd", None)
        if self.tokens:
            details.append((f"Tokens{runs}", f"{self.tokens:,}"))
            evidence.pop("tokens", None)
        for name, value in [*evidence.items(), *self.dimensions.items()]:
            if value is not None:
                details.append((name.replace("_", " "), _figure(value)))
        return details

    def labelled_links(self) -> list[tuple[str, str]]:
        return [(label, self.links[name]) for name, label in _LINK_LABELS.items() if name in self.links]

    def text(self) -> str:
        """All but the title and the links, as plain text that makes no mention or link."""
        lines = self.story()
        if self.status == "firing":
            lines += [f"{name}: {value}" for name, value in self.details()]
            lines += [f"What to do: {self.advice}"] * bool(self.advice)
        return inert("\n".join(lines))


def _figure(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    return str(value)
