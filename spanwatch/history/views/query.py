"""What a view can be asked. The same models check the API's parameters and describe them."""

import re
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from spanwatch.common import clock
from spanwatch.common.section import Section

MOST_ROWS = 1_000_000
MOST_RUNS = 5000
MOST_PAIRS = 16  # of a dimension and a value, in one query
NO_END = 1e18

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_DAYS_AGO = {"today": 0, "yesterday": 1}  # each stands for the start of that UTC day


def moment(text: str) -> float:
    """Unix seconds from an age such as "24h", an ISO date or time (UTC unless it says otherwise), or a word."""
    if text == "all":
        return 0.0
    if text in _DAYS_AGO:
        return (clock.now() // _SECONDS["d"] - _DAYS_AGO[text]) * _SECONDS["d"]
    if age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text.strip().lower()):
        return max(0.0, clock.now() - float(age[1]) * _SECONDS[age[2]])
    try:
        parsed = datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError('give an age such as "24h" or "7d", a date such as "2026-03-01", "today" or "all"') from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def end_moment(text: str | None) -> float:
    return moment(text) if text and text != "all" else NO_END


def _check_moment(text: str) -> str:
    moment(text)
    return text


def _check_pair(text: str) -> str:
    if not all(text.partition("=")):
        raise ValueError("give a dimension and its value, such as tenant=acme")
    return text


def _check_grouping(text: str) -> str:
    if "," in text and not text.startswith("dimension."):
        raise ValueError("give one grouping, such as model or user: a table cannot be grouped by several")
    return text


Moment = Annotated[str, AfterValidator(_check_moment)]
Cursor = Annotated[int | None, Field(ge=0, lt=2**63)]
Grouping = Annotated[str, Field(min_length=1), AfterValidator(_check_grouping)]
Order = Literal[
    "newest", "oldest", "most_expensive", "cheapest", "longest", "shortest", "most_steps", "fewest_steps", "stored"
]


class Period(Section):
    since: Moment = Field(default="24h", description='An age such as "24h" or "7d", an ISO date or time, or "all".')


class AgentQuery(Section):
    agent: str | None = Field(default=None, description="Only this agent.")


class Window(AgentQuery, Period):
    until: Moment | None = Field(default=None, description="In the same forms as `since`. Default: now.")

    @property
    def bounds(self) -> tuple[float, float]:
        return moment(self.since), end_moment(self.until)


class HealthQuery(Window):
    limit: int = Field(default=200, ge=1, le=MOST_ROWS, description="The most rows of each kind, the busiest first.")


class VersionQuery(AgentQuery):
    limit: int = Field(default=5, ge=1, le=5000, description="The most versions of each agent and kind, newest first.")


class CostQuery(Window):
    by: Grouping = Field(default="agent", description="agent, model, tool, cause, step, or a dimension.")
    limit: int = Field(default=50, ge=1, le=MOST_ROWS, description="The most rows. The rest are summed in one more.")


class ChangeQuery(CostQuery):
    since: Moment = Field(
        default="today", description='The start of the later period: "today", "yesterday", an age or a date.'
    )

    @model_validator(mode="after")
    def _has_a_period_before(self) -> Self:
        if not 0 < self.bounds[0] < min(self.bounds[1], clock.now() + 1):
            raise ValueError("since must be a time in the past, and before until")
        return self


class RunQuery(Window):
    q: str | None = Field(
        default=None,
        max_length=2000,
        description="One or several of: an id, a run's name, an agent, a dimension's value, or DIMENSION=VALUE.",
    )
    since: Moment = Field(default="all", description="Only runs whose last span arrived since then, as costs count.")
    began_since: Moment | None = Field(default=None, description='An age such as "24h", or an ISO date or time.')
    began_until: Moment | None = Field(default=None, description="In the same forms as `began_since`.")
    only: list[Literal["flagged", "failed", "killed", "open", "closed"]] = Field(
        default=[], max_length=4, description="Repeatable."
    )
    detector: str | None = Field(default=None, description="Only runs with a finding of this detector.")
    where: list[Annotated[str, AfterValidator(_check_pair)]] = Field(
        default=[], max_length=MOST_PAIRS, description="DIMENSION=VALUE. Repeatable."
    )
    without: str | None = Field(default=None, description="Only runs that lack this dimension.")
    model: str | None = Field(default=None, description="Only closed runs that called this model.")
    tool: str | None = Field(default=None, description="Only closed runs that called this tool.")
    fault: str | None = Field(
        default=None, description='Only runs in which a tool or model went wrong: "failed NAME" or "empty NAME".'
    )
    order: Order = Field(default="newest", description="`stored` is the last stored first, and the quickest to page.")
    before: Cursor = Field(default=None, description="A page's `next`, for the page that follows it.")
    after: Cursor = Field(default=None, description="A page's `previous`, for the page that precedes it.")
    last: bool = Field(default=False, description="The last page.")
    limit: int = Field(default=50, ge=1, le=MOST_RUNS)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if (self.before is not None) + (self.after is not None) + self.last > 1:
            raise ValueError("give only one of before, after and last")
        if self.began_since and moment(self.began_since) >= end_moment(self.began_until):
            raise ValueError("the time range must start before it ends")
        return self


class TranscriptQuery(Section):
    run: str | None = Field(default=None, description="Which run of the trace. Default: the latest that is recorded.")


class StepQuery(Section):
    run: str | None = Field(default=None, description="Which run of the trace. Default: the latest.")
    span: str | None = Field(default=None, description="Start at the page of steps that has this span.")
    offset: int | None = Field(default=None, ge=0, description="Default: the part with the strongest finding.")
    limit: int = Field(default=300, ge=1, le=100_000)


class Page(Section):
    before: float | None = Field(default=None, description="The `next` of the page before.")
    limit: int = Field(default=50, ge=1, le=5000)
