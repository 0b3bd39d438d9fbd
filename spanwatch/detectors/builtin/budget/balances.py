"""What each shared budget has left, worked out from what its accounts have published."""

from collections.abc import Hashable, Mapping
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from heapq import nlargest
from typing import Any, NamedTuple, cast

from msgspec import Struct

from spanwatch.detectors import Run
from spanwatch.detectors.builtin.budget import accounts
from spanwatch.detectors.builtin.budget.accounts import UNITS, BudgetSettings, Cap, Tally, fullest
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
    account: type[accounts.Account]
    prefix: str  # of the subjects of its accounts
    only: frozenset[str] = frozenset()
    resets: float | None = None

    def covers(self, name: str) -> bool:
        return not self.only or fits_any(name, self.only)

    def name_of(self, run: Run) -> str | None:
        """Whose account the run is charged to, if the budget covers it."""
        name = {"": "", "agent": run.agent}.get(self.per, run.dimensions.get(self.per))
        return name if name is not None and self.covers(name) else None

    def name_in(self, key: AccountKey) -> str | None:
        """Whose account this is, if it is one of this budget's."""
        if key[0] == self.account.name and key[2].startswith(self.prefix):
            name = key[2].removeprefix(self.prefix)
            return name if self.covers(name) else None
        return None

    def used(self, published: Published, name: str) -> Tally:
        return Tally(*published.get((self.account.name, "", self.prefix + name)) or ())

    def is_spent(self, published: Published, name: str) -> bool:
        """A run may use a budget to its last cent, but then the next call would overrun it."""
        return self.covers(name) and fullest(self.cap, self.used(published, name)).fraction >= 1

    def report(self, published: Published, most: int, wanted: str | None = None) -> BudgetReport:
        """The fullest accounts, of all or of those that are wanted: a name in any case, or a pattern."""
        names = {name for name in self.only if not has_wildcard(name)} if self.per else {""}
        names.update(filter(None, map(self.name_in, published)))
        tallies = {name: self.used(published, name) for name in names}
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


def used_and_left(used: float, left: float, unit: str, unpriced_calls: int) -> tuple[str, str]:
    """In words. Dollars that leave calls out are only bounds."""
    if unit == "usd" and unpriced_calls:
        return f"≥{amount(used, unit)}" if used else "unknown", f"{'≤' if left else ''}{amount(left, unit)}"
    return amount(used, unit), amount(left, unit)


def shared_budgets(settings: type[BudgetSettings], now: float) -> list[SharedBudget]:
    return _in_minute(cast(Hashable, settings), int(now // 60))


@lru_cache(16)
def _in_minute(settings: type[BudgetSettings], minute: int) -> list[SharedBudget]:
    today, budgets = datetime.fromtimestamp(minute * 60, settings.zone()).date(), []
    for cap in settings.periods:
        if cap.period == "day":
            period, following = f"{today}", today + timedelta(days=1)
        else:
            period, following = f"{today:%Y-%m}", date(today.year + today.month // 12, today.month % 12 + 1, 1)
        resets = datetime.combine(following, time(), settings.zone()).timestamp()
        prefix = f"{period} {cap.per} "
        budgets.append(SharedBudget(cap.label, cap.per, cap, accounts.PeriodAccount, prefix, cap.only, resets))
    if settings.session:
        budgets.append(SharedBudget("session", "session", settings.session, accounts.SessionAccount, ""))
    return budgets
