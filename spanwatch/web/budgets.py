"""What budgets have left, for the API and the console."""

from msgspec import Struct
from pydantic import Field

from spanwatch.common import clock
from spanwatch.common.section import Section
from spanwatch.content.values import label
from spanwatch.detectors.builtin.budget.balances import BudgetReport, shared_budgets
from spanwatch.history.views.query import MOST_ROWS
from spanwatch.streams.host import Host
from spanwatch.streams.refusals import budget_plugin


class BudgetQuery(Section):
    name: str | None = Field(default=None, description="Only this tenant, user, session or agent, or a pattern.")
    limit: int = Field(default=20, ge=1, le=MOST_ROWS, description="The most accounts of each budget, fullest first.")


class BudgetList(Struct):
    budgets: list[BudgetReport]


def budgets_of(host: Host, query: BudgetQuery) -> BudgetList:
    plugin, published = budget_plugin(host.context), dict(host.published)
    budgets = list(shared_budgets(plugin.cls, clock.now())) if plugin else []
    reports = [budget.report(published, query.limit, label(query.name) or None) for budget in budgets]
    found = [report for report in reports if report.accounts]
    return BudgetList(found if query.name and found else reports)
