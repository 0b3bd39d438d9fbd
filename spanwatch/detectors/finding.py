"""What a detector reports, and what a person makes of it."""

from typing import Literal

from msgspec import Struct

Action = Literal["record", "notify", "steer", "kill"]
Severity = Literal["info", "warning", "critical"]
Evidence = dict[str, bool | int | float | str | None]
Whose = dict[str, float]  # for erasure: the digest of each dimension's value, and when its run or account began
Unit = Literal["share", "usd", "count", "seconds", "score"]

STRENGTH: dict[Action, int] = {"record": 0, "notify": 1, "steer": 2, "kill": 3}
NEW_NORMAL_TITLE = "The new normal"  # begins the title of an all-clear whose change has come to stay


class Chart(Struct):
    """Something measured across runs, before and after it changed."""

    label: str
    unit: Unit
    points: list[tuple[float, float]]  # a time and a value
    low: float  # the usual range
    high: float
    changed_at: float


class Finding(Struct):
    """Report it whenever it holds: the engine drops repeats of a subject that are no stronger than the last."""

    summary: str  # one sentence: what happened
    action: Action = "notify"
    subject: str = ""  # findings of one agent, detector and subject share an incident
    advice: str = ""  # what a person should do about it
    evidence: Evidence = {}
    span_ids: list[str] = []
    tool: str = ""  # the tool or model at fault, for policies and for holding alerts back during its outage
    hint: str = ""  # for the agent's next prompt, so never text from a span
    severity: Severity | None = None  # by default it follows the action
    resolved: bool = False  # a fleet detector's all-clear
    since: float = 0.0  # when a fleet's trouble began, as `fleet.now` had it, if that was before it was noticed
    urgent: bool = False  # people hear of it at once, and not in the digest: the run does harm, or the user asked
    title: str = ""  # the whole first line of its alert, which then shows no figures but those of `summary`
    # The rest is for fleet findings.
    chart: Chart | None = None
    dimensions: dict[str, str] = {}  # its cause, such as a version or a tenant
    agents: tuple[str, ...] = ()  # those that it affects, if its detector spans agents


class Verdict(Struct, kw_only=True, tag_field="type", tag="verdict"):
    """A person's word on whether a finding was right. It may come twice, and a later one replaces it."""

    finding_id: str
    trace_id: str
    right: bool
    author: str
    time: float
    # These six are the finding's.
    detector: str = ""
    agent: str = ""
    action: Action = "record"  # after policy
    subject: str = ""
    tool: str = ""
    evidence: Evidence = {}
    withdrawn: bool = False  # the verdict was taken back; `right` is then true, as if nobody had objected
    whose: Whose = {}
    accepted: bool = False  # the change that a fleet finding tells of is the new normal
    reason: str = ""  # of an acceptance
