"""What a budget allows, and the ledgers that runs on all workers share."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, model_validator

from spanwatch.detectors.base import BaseDetector, FleetDetector, state
from spanwatch.detectors.finding import Evidence, Finding
from spanwatch.detectors.run import Fleet, Run
from spanwatch.detectors.wording import amount
from spanwatch.section import Section
from spanwatch.spans.step import Allowance

UNITS = ("usd", "tokens", "steps", "seconds")
Usage = Sequence[float]  # one number for each of UNITS


class Limits(Section):
    usd: Annotated[float, Field(gt=0)] | None = None
    tokens: Annotated[int, Field(gt=0)] | None = None
    steps: Annotated[int, Field(gt=0)] | None = None
    seconds: Annotated[float, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if not (self.usd or self.tokens or self.steps or self.seconds):
            raise ValueError("a budget needs usd, tokens, steps or seconds")
        return self


class PeriodLimits(Limits):
    period: Literal["day", "month"]
    per: str = ""  # "agent" or a dimension, each value of which has its own budget; "" for one budget in all
    only: frozenset[str] = frozenset()  # the values that it covers; by default all

    @model_validator(mode="after")
    def _only_needs_per(self) -> Self:
        if self.only and not self.per:
            raise ValueError("`only` lists values of `per`, which is not set")
        return self

    @property
    def label(self) -> str:
        return f"{'daily' if self.period == 'day' else 'monthly'} {self.per or 'overall'}"


class Share(NamedTuple):
    """How much of one limit is used."""

    used: float
    limit: float
    unit: str

    @property
    def fraction(self) -> float:
        # Sums of prices drift in their last digits, and a run that is exactly on its budget is not over it.
        return round(self.used / self.limit, 9) if self.limit else self.used * 1e9

    @property
    def evidence(self) -> Evidence:
        return {"used": self.used, "limit": self.limit, "unit": self.unit}

    def __str__(self) -> str:
        return f"{amount(self.used, self.unit)} of a budget of {amount(self.limit, self.unit)}"


def fullest(limits: Limits | Allowance, usage: Usage) -> Share:
    bounds = (limits.usd, limits.tokens, limits.steps, limits.seconds)
    shares = (Share(*row) for row in zip(usage, bounds, UNITS, strict=True) if row[1] is not None)  # type: ignore[arg-type]
    return max(shares, key=lambda share: share.fraction, default=Share(0, 1, "steps"))


class BudgetSettings(BaseDetector):
    run: Limits | None = None
    agents: dict[str, Limits] = {}  # for one run of that agent, in place of `run`
    session: Limits | None = None
    periods: list[PeriodLimits] = []
    warn_at: Annotated[float, Field(gt=0, le=1)] = 0.8
    action: Literal["notify", "steer", "kill"] = "kill"
    timezone: str = "UTC"

    _any_set = False  # asked at every step

    @classmethod
    def check_settings(cls) -> None:
        cls._any_set = bool(cls.run or cls.agents or cls.session or cls.periods)
        try:
            _date(0, cls.timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError("timezone must be a name such as UTC or Europe/Paris") from None


class Ledger(BudgetSettings, FleetDetector):
    """Adds up what runs report. It publishes usage, never a verdict, so a raised limit takes effect at once."""

    per_agent = False

    used: list[float] = state([0.0] * len(UNITS))
    shown: list[float] = state([0.0] * len(UNITS))

    def charge(self, fleet: Fleet, usage: Usage, budgets: Sequence[Limits]) -> None:
        self.used = [before + more for before, more in zip(self.used, usage, strict=True)]
        if any(self._stage(limits, self.used) > self._stage(limits, self.shown) for limits in budgets):
            self.shown = self.used
            fleet.publish(self.used)

    def _stage(self, limits: Limits, usage: Usage) -> int:
        fraction = fullest(limits, usage).fraction
        return (fraction > self.warn_at) + (fraction > 1)


class SessionLedger(Ledger):
    """One instance a session."""

    forget_after = 7 * 86400.0

    def on_report(self, fleet: Fleet, value: Any) -> Finding | None:
        self.charge(fleet, value, [self.session] if self.session else [])
        return None


class PeriodLedger(Ledger):
    """One instance for each day or month and value of a dimension."""

    resolve_after = 86400.0

    def on_report(self, fleet: Fleet, value: Any) -> Finding | None:
        period, per, whose, usage = value
        budgets = [b for b in self.periods if (b.period, b.per) == (period, per) and (not b.only or whose in b.only)]
        self.charge(fleet, usage, budgets)
        for limits in budgets:
            share = fullest(limits, self.used)
            if share.fraction > self.warn_at:
                return Finding(
                    f"{f'The {per} {whose} has' if per else 'All runs together have'} used {share} for the {period}.",
                    subject=f"{limits.label} warning",
                    advice=f"Raise the budget or cut the use: once it is spent, the action is {self.action}.",
                    evidence=share.evidence,
                )
        return None


def period_accounts(settings: BudgetSettings, run: Run) -> Iterator[tuple[PeriodLimits, str, str]]:
    """Each period budget that covers the run, with the run's value of its dimension and the subject of its ledger."""
    for limits in settings.periods:
        whose = run.agent if limits.per == "agent" else run.dimensions.get(limits.per) if limits.per else ""
        if whose is not None and (not limits.only or whose in limits.only):
            day = _date(int(run.now // 60), settings.timezone)
            yield limits, whose, f"{day if limits.period == 'day' else day[:7]} {limits.per} {whose}"


@lru_cache(maxsize=16)
def _date(minute: int, timezone: str) -> str:
    return datetime.fromtimestamp(minute * 60, UTC if timezone == "UTC" else ZoneInfo(timezone)).date().isoformat()
