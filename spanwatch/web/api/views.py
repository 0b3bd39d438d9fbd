"""The views that need more than history: the API and the console both serve them."""

from typing import cast

from msgspec import Struct

from spanwatch.alerts.incidents.incident import MANY_AGENTS, MANY_SUBJECTS
from spanwatch.common import clock
from spanwatch.control.orders import covers
from spanwatch.control.records import Command, Incident
from spanwatch.detectors import Run
from spanwatch.doctor import Diagnosis, diagnose
from spanwatch.history.store.database import Database
from spanwatch.history.views import detail, health, overview
from spanwatch.history.views.incident import IncidentDetail, incident_detail
from spanwatch.history.views.query import HealthQuery, StepQuery, Window
from spanwatch.streams.host import Host


class AgentList(Struct):
    agents: list[health.AgentHealth]


class Doctor(Struct):
    diagnoses: list[Diagnosis]


def orders_in_force(host: Host) -> list[Command]:
    now = clock.now()
    return [order for order in [*host.orders.holds.values(), *host.orders.kills.values()] if order.until > now]


def overview_of(db: Database, host: Host, window: Window) -> overview.Overview:
    return overview.overview(db, window, host.settings.history.assumed_calls, clock.now())


def run_of(db: Database, host: Host, trace_id: str, query: StepQuery) -> detail.RunDetail | None:
    loop = next((plugin.new() for plugin in host.context.run_plugins if plugin.key == "loop"), None)
    if view := detail.run_detail(db, trace_id.lower(), query, host.context.prices.cost, loop):
        run = cast(Run, view.run)  # it has all that an order goes by
        view.orders = [order for order in orders_in_force(host) if covers(order, run)]
    return view


def incident_of(db: Database, host: Host, incident_id: str) -> IncidentDetail | None:
    if view := incident_detail(db, incident_id, host.settings.runs.grace_seconds):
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


def agents_of(db: Database, host: Host, query: HealthQuery) -> AgentList:
    return AgentList(health.agents(db, query, dict(host.published), query.limit))


def doctor_of(db: Database, host: Host, agent: str | None) -> Doctor:
    return Doctor(
        diagnose(health.latest_steps(db, agent), host.context.plugins, host.context.prices, dict(host.published))
    )
