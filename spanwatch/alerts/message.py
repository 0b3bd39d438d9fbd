"""What a destination is given. As JSON it is the webhook's body, which message.v1.schema.json describes."""

from collections.abc import Callable
from datetime import datetime
from typing import Literal

from msgspec import Struct

from spanwatch.alerts.text import inert
from spanwatch.control.kills import Reason
from spanwatch.detectors.finding import Action, Evidence, Severity

Event = Literal["opened", "updated", "refreshed", "resolved", "backlog", "digest", "test"]
Fuse = Literal["", "withholding", "resumed"]
Outcome = Literal["reported", "steered", Reason]

_LINK_LABELS = {"run": "Open the run", "trace": "Open the trace", "incident": "Open the incident", "console": "Console"}


class Message(Struct, kw_only=True):
    """All of its text is already clipped and masked."""

    version: int = 1
    id: str  # the same on every try
    incident_id: str
    event: Event
    status: Literal["firing", "resolved", "digest"]
    title: str
    summary: str
    notes: list[str] = []  # sentences: what became of the runs, the fuse, and so on
    details: list[str] = []  # for people, each as "name: value": the cost, the dimensions and so on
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
        of_several = self.scope == "run" and self.count > 1  # so that its figures are not taken for those of all
        return [f"One of the runs: {self.summary}" if of_several else self.summary, *self.notes]

    def labelled_links(self) -> list[tuple[str, str]]:
        return [(label, self.links[name]) for name, label in _LINK_LABELS.items() if name in self.links]

    def text(self) -> str:
        """All but the title and the links, as plain text that makes no mention or link."""
        return inert("\n".join([*self.story(), *self.details, *self.what_to_do()]))

    def whole(self, escape: Callable[[str], str] = str) -> str:
        """All of it as plain text, in the order in which a chat shows it. All lines but our links are escaped."""
        links = [f"{label}: {url}" for label, url in self.labelled_links()]
        opening = [self.title, *self.story(), *self.details]
        return "\n".join([*map(escape, opening), *links, *map(escape, self.what_to_do())])

    def what_to_do(self) -> list[str]:
        return [f"What to do: {self.advice}"] if self.advice and self.status == "firing" else []
