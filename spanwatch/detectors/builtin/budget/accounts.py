"""What a budget allows, and the accounts that runs on all workers share."""

from collections.abc import Sequence
from datetime import UTC, tzinfo
from itertools import zip_longest
from typing import Annotated, Any, Literal, NamedTuple, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, model_validator

from spanwatch.common.section import Section
from spanwatch.detectors import Finding, Fleet, FleetDetector, state
from spanwatch.detectors.base import DAY, HOUR, BaseDetector
from spanwatch.detectors.finding import Evidence
from spanwatch.detectors.wording import amount
from spanwatch.protocol.step import Allowance
from spanwatch.spans.patterns import fits_any

LONGEST_DAY = DAY + 2 * HOUR  # when the clocks go back
UNITS = ("usd", "tokens", "steps", "seconds")
Usage = Sequence[float]  # the fields of a Tally, or its first ones


class Tally(NamedTuple):
    """What a run reports to an account, and what an account publishes. It starts with UNITS."""

    usd: float = 0.0
    tokens: float = 0.0
    steps: float = 0.0
    seconds: float = 0.0
    refused_runs: float = 0.0
    unpriced_calls: float = 0.0  # `usd` leaves them out
    since: float = 0.0  # of an account: when it was first charged, if that is known


class Cap(Section):
    usd: Annotated[float, Field(gt=0)] | None = None  # dollars
    tokens: Annotated[int, Field(gt=0)] | None = None  # input and output tokens
    steps: Annotated[int, Field(gt=0)] | None = None  # model and tool calls
    seconds: Annotated[float, Field(gt=0)] | None = None  # a run's duration, or the sum of the runs' durations

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if not (self.usd or self.tokens or self.steps or self.seconds):
            raise ValueError("a budget needs usd, tokens, steps or seconds")
        return self


class PeriodCap(Cap):
    period: Literal["day", "month"]  # of the calendar
    per: str = ""  # "agent" or a dimension, each value of which has its own budget; "" for one budget in all
    only: frozenset[str] = frozenset()  # patterns for the values that it covers; by default all

    @model_validator(mode="after")
    def _only_needs_per(self) -> Self:
        if self.only and not self.per:
            raise ValueError("`only` lists values of `per`, which is not set")
        return self

    def covers(self, name: str) -> bool:
        return not self.only or fits_any(name, self.only)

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


def fullest(cap: Cap | Allowance, usage: Usage) -> Share:
    """Asked several times at each step, so it makes no more objects than it must."""
    most = None
    for index, limit in enumerate((cap.usd, cap.tokens, cap.steps, cap.seconds)):
        if limit is not None:
            share = Share(usage[index], limit, UNITS[index])
            if most is None or share.fraction > most.fraction:
                most = share
    return most or Share(0, 1, "steps")


class BudgetSettings(BaseDetector):
    run: Cap | None = None  # for each run
    agents: dict[str, Cap] = {}  # for one run of an agent that fits the pattern, in place of `run`
    session: Cap | None = None  # for all runs with one session id, of any agent
    periods: list[PeriodCap] = []
    warn_at: Annotated[float, Field(gt=0, le=1)] = 0.8  # it notifies when this share is used
    action: Literal["notify", "steer", "kill"] = "kill"  # when a budget is exceeded
    timezone: str = "UTC"  # in which days and months begin

    @classmethod
    def check_settings(cls) -> None:
        try:
            cls.zone()
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError("timezone must be a name such as UTC or Europe/Paris") from None

    @classmethod
    def zone(cls) -> tzinfo:
        return UTC if cls.timezone == "UTC" else ZoneInfo(cls.timezone)  # which needs a time zone database


class Account(BudgetSettings, FleetDetector):
    """Adds up what runs report. It publishes usage, never a verdict, so a raised limit takes effect at once."""

    per_agent = False

    used: list[float] = state([0.0] * len(UNITS))

    def on_report(self, fleet: Fleet, value: Any) -> Finding | None:
        before = self.used if any(self.used) else Tally(since=fleet.now)
        self.used = [one + more for one, more in zip_longest(before, value, fillvalue=0.0)]
        fleet.publish(self.used)
        return None


class SessionAccount(Account):
    """One instance a session."""

    name = "session_ledger"  # the key of its saved state
    dimension = "session"
    forget_after = 7 * DAY


class PeriodAccount(Account):
    """One instance for each day or month and value of a dimension."""

    name = "period_ledger"  # the key of its saved state
    resolve_after = DAY
    _room = 6  # by default, for 100,000 tenants' accounts of today, of yesterday and of the month

    warning: str = state("")  # the subject of the warning that stands

    @classmethod
    def _forget_after(cls, subject: str) -> float:
        is_daily = subject.partition(" ")[0].count("-") == 2
        return LONGEST_DAY if is_daily else cls.forget_after

    @classmethod
    def _owner(cls, subject: str) -> dict[str, str]:
        rest = subject.partition(" ")[2]
        # A dimension's name may have a space in it, and its budget may have been removed since.
        pers = [cap.per for cap in cls.periods if rest.startswith(f"{cap.per} ")]
        per = max(pers, key=len, default=rest.partition(" ")[0])
        return {} if per in ("", "agent") else {per: rest.removeprefix(f"{per} ")}

    def on_report(self, fleet: Fleet, value: Any) -> Finding | None:
        period, per, whose, usage = value
        super().on_report(fleet, usage)
        for cap in [cap for cap in self.periods if (cap.period, cap.per) == (period, per) and cap.covers(whose)]:
            share = fullest(cap, self.used)
            if share.fraction > self.warn_at:
                self.warning = f"{cap.label} warning"
                return Finding(
                    f"{f'The {per} {whose} has' if per else 'All runs together have'} used {share} for the {period}.",
                    subject=self.warning,
                    advice=f"Raise the budget or cut the use: once it is spent, the action is {self.action}.",
                    evidence=share.evidence,
                )
        if self.warning:
            subject, self.warning = self.warning, ""
            return Finding("The budget has been raised or removed.", subject=subject, resolved=True)
        return None
