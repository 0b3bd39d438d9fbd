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
    Tally,
    fullest,
    subject_prefix,
    today,
    zone,
)
from spanwatch.detectors.wording import amount
from spanwatch.spans.patterns import fits, fits_any, has_wildcard

AccountKey = tuple[str, str, str]  # as the fleet stage has it: the account's class, no agent, and its subject
Published = Mapping[AccountKey, Any]


class Balance(Struct):
    """One tenant's, session's or agent's part of a budget. Amounts are by unit."""

    name: str
    used: dict[str, float]
    left: dict[str, float]
    share: float  # of the limit that is nearest, and above 1 once it is overrun
    spent: bool
    unpriced_calls: int  # what is used in dollars leaves them out
    refused_runs: int


class BudgetReport(Struct):
    budget: str  # such as "daily tenant"
    per: str  # "agent" or a dimension, or "" if all runs share it
    limits: dict[str, float]
    resets: float | None
    accounts: int  # how many there are, of which `balances` has the fullest
    spent: int
    balances: list[Balance]
    only: list[str]
    since: float | None  # its first charge in this period, if that is known. Earlier use is not counted
    refused_runs: int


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
        return not self.only or fits_any(name, self.only)

    def name_in(self, key: AccountKey) -> str | None:
        """Whose account this is, if it is one of this budget's."""
        if key[0] == self.account and key[2].startswith(self.prefix):
            name = key[2].removeprefix(self.prefix)
            return name if self.covers(name) else None
        return None

    def used(self, published: Published, name: str) -> Tally:
        return Tally(*published.get((self.account, "", self.prefix + name)) or ())

    def is_spent(self, published: Published, name: str) -> bool:
        """A run may use a budget to its last cent, but then the next call would overrun it."""
        return self.covers(name) and fullest(self.cap, self.used(published, name)).fraction >= 1

    def report(self, published: Published, most: int, wanted: str | None = None) -> BudgetReport:
        """The fullest accounts, of all or of those that are wanted: a name in any case, or a pattern."""
        tallies = {name: self.used(published, name) for name in self._names(published)}
        starts = [tally.since for tally in tallies.values() if any(tally)]
        if wanted in tallies:
            tallies = {wanted: tallies[wanted]}
        elif wanted:
            tallies = {name: tally for name, tally in tallies.items() if name and fits(name.lower(), wanted.lower())}
        shares = {name: fullest(self.cap, tally).fraction for name, tally in tallies.items()}
        limits = self.cap.model_dump(include=set(UNITS), exclude_none=True)
        balances = []
        for name, share in nlargest(most, shares.items(), key=lambda pair: (pair[1], pair[0])):
            tally = tallies[name]
            used = {unit: getattr(tally, unit) for unit in limits}
            left = {unit: max(0.0, round(limit - used[unit], 9)) for unit, limit in limits.items()}
            counts = int(tally.unpriced_calls), int(tally.refused_runs)
            balances.append(Balance(name, used, left, share, share >= 1, *counts))
        return BudgetReport(
            *(self.label, self.per, limits, self.resets),
            accounts=len(shares),
            spent=sum(share >= 1 for share in shares.values()),
            balances=balances,
            only=sorted(self.only),
            since=min(starts, default=None) or None,
            refused_runs=int(sum(tally.refused_runs for tally in tallies.values())),
        )

    def _names(self, keys: Iterable[AccountKey]) -> set[str]:
        known = {name for name in self.only if not has_wildcard(name)} if self.per else {""}
        return known | {name for key in keys if (name := self.name_in(key))}


def used_and_left(used: float, left: float, unit: str, unpriced_calls: int) -> tuple[str, str]:
    """In words. Dollars that leave calls out are only bounds."""
    if unit == "usd" and unpriced_calls:
        return f"≥{amount(used, unit)}" if used else "unknown", f"{'≤' if left else ''}{amount(left, unit)}"
    return amount(used, unit), amount(left, unit)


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
