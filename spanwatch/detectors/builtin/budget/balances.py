"""What each shared budget has left, worked out from what its accounts have published."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime, time, timedelta
from heapq import nlargest
from typing import Any, NamedTuple

from msgspec import Struct

from spanwatch.detectors.builtin.budget.accounts import (
    UNITS,
    BudgetSettings,
    Cap,
    PeriodAccount,
    PeriodCap,
    SessionAccount,
    Usage,
    fullest,
    subject_prefix,
    today,
    zone,
)

AccountKey = tuple[str, str, str]  # as the fleet stage has it: the account's class, no agent, and its subject
Published = Mapping[AccountKey, Any]

UNUSED = (0.0,) * len(UNITS)


class Balance(Struct):
    """One tenant's, session's or agent's part of a budget. Amounts are by unit."""

    name: str
    used: dict[str, float]
    left: dict[str, float]
    share: float  # of the limit that is nearest, and above 1 once it is overrun
    spent: bool


class BudgetReport(Struct):
    budget: str  # such as "daily tenant"
    per: str  # "agent" or a dimension, or "" if all runs share it
    limits: dict[str, float]
    resets: float | None
    accounts: int  # how many there are, of which `balances` has the fullest
    spent: int
    balances: list[Balance]


class SharedBudget(NamedTuple):
    """A budget that spans runs, in its present period."""

    label: str
    per: str
    cap: Cap
    account: str
    prefix: str  # of the subjects of its accounts
    only: frozenset[str] = frozenset()
    resets: float | None = None

    def covers(self, name: str) -> bool:
        return not self.only or name in self.only

    def name_in(self, key: AccountKey) -> str | None:
        """Whose account this is, if it is one of this budget's."""
        if key[0] == self.account and key[2].startswith(self.prefix):
            name = key[2].removeprefix(self.prefix)
            return name if self.covers(name) else None
        return None

    def used(self, published: Published, name: str) -> Usage:
        return published.get((self.account, "", self.prefix + name)) or UNUSED

    def is_spent(self, published: Published, name: str) -> bool:
        """A run may use a budget to its last cent, but then the next call would overrun it."""
        return self.covers(name) and fullest(self.cap, self.used(published, name)).fraction >= 1

    def report(self, published: Published, most: int, name: str | None = None) -> BudgetReport:
        """The fullest accounts; or that of one name, even if it has used nothing."""
        names = self._names(published) if name is None else {name} if self.per and self.covers(name) else set()
        shares = {each: fullest(self.cap, self.used(published, each)).fraction for each in names}
        limits = self.cap.model_dump(include=set(UNITS), exclude_none=True)
        balances = []
        for each, share in nlargest(most, shares.items(), key=lambda pair: (pair[1], pair[0])):
            used = {
                unit: value for unit, value in zip(UNITS, self.used(published, each), strict=True) if unit in limits
            }
            left = {unit: max(0.0, round(limit - used[unit], 9)) for unit, limit in limits.items()}
            balances.append(Balance(each, used, left, share, share >= 1))
        spent = sum(share >= 1 for share in shares.values())
        return BudgetReport(self.label, self.per, limits, self.resets, len(shares), spent, balances)

    def _names(self, keys: Iterable[AccountKey]) -> set[str]:
        known = set(self.only) if self.per else {""}
        return known | {name for key in keys if (name := self.name_in(key))}


def shared_budgets(settings: type[BudgetSettings], now: float) -> Iterator[SharedBudget]:
    for cap in settings.periods:
        prefix = subject_prefix(cap, day := today(now, settings.timezone))
        resets = datetime.combine(_next_period(cap, date.fromisoformat(day)), time(), zone(settings.timezone))
        yield SharedBudget(cap.label, cap.per, cap, PeriodAccount.name, prefix, cap.only, resets.timestamp())
    if settings.session:
        yield SharedBudget("session", "session", settings.session, SessionAccount.name, "")


def _next_period(cap: PeriodCap, day: date) -> date:
    if cap.period == "day":
        return day + timedelta(days=1)
    return date(day.year + day.month // 12, day.month % 12 + 1, 1)
