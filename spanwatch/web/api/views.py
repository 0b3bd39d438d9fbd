"""What history and the host can be asked. The console's pages show the same views."""

from typing import cast

from msgspec import Struct
from pydantic import Field

from spanwatch.alerts.incidents.incident import MANY_AGENTS, MANY_SUBJECTS
from spanwatch.common import clock
from spanwatch.common.section import Section
from spanwatch.content.values import label
from spanwatch.control.orders import covers
from spanwatch.control.records import Incident
from spanwatch.detectors import Run
from spanwatch.detectors.builtin.budget.balances import BudgetReport, shared_budgets
from spanwatch.doctor import Diagnosis, diagnose
from spanwatch.history.store.database import Database
from spanwatch.history.store.recordings import all_recordings
from spanwatch.history.views import advice, audit, changes, costs, detail, health, kills, listing, overview, versions
from spanwatch.history.views.incident import IncidentDetail, incident_detail
from spanwatch.history.views.query import MOST_ROWS, AgentQuery, HealthQuery, Page, Period, StepQuery, Window
from spanwatch.streams.host import DeadLetter, Host
from spanwatch.streams.refusals import budget_plugin
from spanwatch.web.api.orders import orders_in_force
from spanwatch.web.routes import Route

for path, view, summary in (
    ("runs", listing.find_runs, "Runs by search or filter, sorted and paged. For a session's, ask `where=session=ID`."),
    ("costs", costs.breakdown, "The cost of closed runs, in rows that add up to the total."),
    ("costs/changes", changes.changes, "A period's cost beside that of the period before, the largest change first."),
    ("costs/groupings", costs.groupings, "What costs can be grouped by."),
    ("advice", advice.advice, "Changes that would have saved each agent money, largest first."),
    ("versions", versions.versions, "Agent and prompt versions, newest first, each beside the one before."),
    ("incidents", audit.incidents, "Incidents, newest first."),
    ("audit", audit.audit, "Every signal, sent or withheld, order, silence, acceptance and erasure, newest first."),
    ("verdicts", kills.verdicts, "The latest verdict on each finding."),
    ("recordings", all_recordings, "The runs that have a recording, latest first, without their content."),
):
    Route(f"GET /api/{path}", summary)(view)


class AgentList(Struct):
    agents: list[health.AgentHealth]


class CallList(Struct):
    calls: list[health.CallHealth]


class Doctor(Struct):
    diagnoses: list[Diagnosis]


class BudgetQuery(Section):
    name: str | None = Field(default=None, description="Only this tenant, user, session or agent, or a pattern.")
    limit: int = Field(default=20, ge=1, le=MOST_ROWS, description="The most accounts of each budget, fullest first.")


class BudgetList(Struct):
    budgets: list[BudgetReport]


@Route("GET /api/overview")
def overview_of(db: Database, host: Host, query: Period) -> overview.Overview:
    """Live runs, spend, open incidents, kills and the money that they saved."""
    return overview.overview(db, Window(since=query.since), host.settings.history.assumed_calls, clock.now())


@Route("GET /api/runs/{trace_id}")
def run_of(db: Database, host: Host, trace_id: str, query: StepQuery) -> detail.RunDetail | None:
    """One run, with its steps, findings, kills and receipts."""
    if view := detail.run_detail(db, trace_id.lower(), query, host.context.prices.cost, host.context.run_plugins):
        run = cast(Run, view.run)  # it has all that an order goes by
        view.orders = [order for order in orders_in_force(host) if covers(order, run)]
    return view


@Route("GET /api/incidents/{id}")
def incident_of(db: Database, host: Host, id: str) -> IncidentDetail | None:
    """One incident, with its chart, its latest runs and findings, the silences that match it and what it holds back."""
    if view := incident_detail(db, id, host.settings.runs.grace_seconds):
        view.silences = host.alerts.silences_over(view.incident)
        # A change may outlast its finding in history.
        if view.incident.chart and not view.findings and (finding := host.alerts.finding_of(view.incident)):
            view.findings = [finding]
        view.acceptable = bool(view.findings) and _is_acceptable(view.incident, host)
    return view


def _is_acceptable(incident: Incident, host: Host) -> bool:
    """It tells of one change, which goes on, and its detector listens to people."""
    is_one = incident.agent != MANY_AGENTS and incident.subject != MANY_SUBJECTS
    plugins = host.context.fleet_plugins.values()
    listens = any(plugin.name == incident.detector and plugin.hook("on_verdict") for plugin in plugins)
    return bool(incident.chart) and is_one and listens and incident.status == "firing" and not incident.new_normal


@Route("GET /api/agents")
def agents_of(db: Database, host: Host, query: HealthQuery) -> AgentList:
    """Each agent's rates and percentiles, beside its baselines."""
    return AgentList(health.agents(db, query, dict(host.published), query.limit))


@Route("GET /api/tools")
def calls_of(db: Database, query: HealthQuery) -> CallList:
    """Each tool's and model's rates and percentiles, beside the week before."""
    return CallList(health.calls(db, query, query.limit))


@Route("GET /api/doctor")
def doctor_of(db: Database, host: Host, query: AgentQuery) -> Doctor:
    """What each agent's latest spans lack, and which detectors that leaves blind."""
    steps = health.latest_steps(db, query.agent)
    return Doctor(diagnose(steps, host.context.plugins, host.context.prices, dict(host.published)))


@Route("GET /api/review")
def unreviewed(db: Database, query: Page) -> kills.KillPage:
    """The kills, sent or withheld, that nobody has yet marked right or wrong."""
    return kills.recent_kills(db, query, unreviewed=True)


@Route("GET /api/budgets")
def budgets_of(db: Database, host: Host, query: BudgetQuery) -> BudgetList:
    """What each daily, monthly and session budget has left."""
    plugin, published = budget_plugin(host.context), dict(host.published)
    budgets = list(shared_budgets(plugin.cls, clock.now())) if plugin else []
    reports = [budget.report(published, query.limit, label(query.name) or None) for budget in budgets]
    found = [report for report in reports if report.accounts]
    return BudgetList(found if query.name and found else reports)


@Route("GET /api/dead-letters")
async def dead_letters(host: Host) -> list[DeadLetter]:
    """The latest input that could not be read: where it was, and why."""
    return list(host.dead_letters)
