"""The views that need more than history: the API and the console both serve them."""

from msgspec import Struct

from spanwatch import clock
from spanwatch.doctor import Diagnosis, diagnose
from spanwatch.history.database import Database
from spanwatch.history.views import detail, health, overview
from spanwatch.history.views.query import HealthQuery, StepQuery, Window
from spanwatch.streams.host import Host


class AgentList(Struct):
    agents: list[health.AgentHealth]


class Doctor(Struct):
    diagnoses: list[Diagnosis]


def overview_of(db: Database, host: Host, window: Window) -> overview.Overview:
    return overview.overview(db, window, host.settings.history.assumed_calls, clock.now())


def run_of(db: Database, host: Host, trace_id: str, query: StepQuery) -> detail.RunDetail | None:
    return detail.run_detail(db, trace_id.lower(), query, host.context.prices.cost)


def agents_of(db: Database, host: Host, window: Window) -> AgentList:
    limit = window.limit if isinstance(window, HealthQuery) else health.MOST_ROWS
    return AgentList(health.agents(db, window, dict(host.published), limit))


def doctor_of(db: Database, host: Host, agent: str | None) -> Doctor:
    return Doctor(
        diagnose(health.latest_steps(db, agent), host.context.plugins, host.context.prices, dict(host.published))
    )
