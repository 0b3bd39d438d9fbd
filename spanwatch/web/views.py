"""The views that need more than history: the API and the console both serve them."""

from typing import cast

from msgspec import Struct

from spanwatch import clock
from spanwatch.control.orders import covers
from spanwatch.detectors import Run
from spanwatch.doctor import Diagnosis, diagnose
from spanwatch.history.database import Database
from spanwatch.history.views import detail, health, overview
from spanwatch.history.views.incident import IncidentDetail, incident_detail
from spanwatch.history.views.query import HealthQuery, StepQuery, Window
from spanwatch.records import Command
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
    return view


def agents_of(db: Database, host: Host, query: HealthQuery) -> AgentList:
    return AgentList(health.agents(db, query, dict(host.published), query.limit))


def doctor_of(db: Database, host: Host, agent: str | None) -> Doctor:
    return Doctor(
        diagnose(health.latest_steps(db, agent), host.context.plugins, host.context.prices, dict(host.published))
    )
