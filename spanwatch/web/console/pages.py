"""The console's routes. Each gathers its views from one snapshot, and renders them off the event loop.

What they take from the host, which the loop goes on changing, they copy in one step under the GIL.
"""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from aiohttp import web
from pydantic import Field

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.common.section import Section
from spanwatch.history.store.database import Database
from spanwatch.history.store.recordings import latest_recorded
from spanwatch.history.views import advice, audit, changes, costs, health, kills, listing, versions
from spanwatch.history.views.query import (
    AgentQuery,
    ChangeQuery,
    CostQuery,
    HealthQuery,
    Page,
    Period,
    RunQuery,
    StepQuery,
    TranscriptQuery,
    VersionQuery,
)
from spanwatch.history.views.sums import within
from spanwatch.streams.archive import Unreadable
from spanwatch.streams.host import Host
from spanwatch.web.access import COOKIE, content_reader, may
from spanwatch.web.api import views
from spanwatch.web.api.alerts import undelivered
from spanwatch.web.api.orders import orders_in_force
from spanwatch.web.console import recorded
from spanwatch.web.console.rendering import PAGE_HEADERS, ROOT, STATIC, link, templates, unpaged
from spanwatch.web.routes import HOLDER, HOST, Callee, Route, parameters, read

Context = dict[str, Any]

ASSET_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
ASSETS = {file.name: ASSET_TYPES[file.suffix] for file in STATIC.iterdir() if file.suffix in ASSET_TYPES}
SESSION_RUNS = 200
MOST_TABS = 40


class SessionQuery(Section):
    id: str = Field(min_length=1)
    before: int | None = Field(default=None, ge=0, lt=2**63)


class AgentsQuery(HealthQuery):
    versions: int = Field(default=5, ge=1, le=5000)


def _page(path: str, template: str, section: str) -> Callable[[Callable[..., object]], None]:
    """Serves what a function gathers for the template: a context, or one view. None is a 404.

    What it gathers under `panels` is filled with recordings, for those who may read them.
    """

    def register(function: Callable[..., object]) -> None:
        gather = Callee(function)

        def prepare(db: Database, request: web.Request) -> tuple[int, str, Context]:
            counts = {"incidents": audit.count_firing(db), "review": kills.count_unreviewed(db, 100)}
            frame = _frame(request, section) | {"counts": counts}
            try:
                query = parameters(request, gather.model, strict=False)  # mail and chat add their own to links
                gathered = gather.call(request, query, db)
            except UserError as error:
                return 400, "problem.html", frame | {"problem": str(error)}
            if gathered is None:
                return 404, "problem.html", frame | {"problem": ""}
            own_address = path.format_map({name: quote(value, safe="") for name, value in request.match_info.items()})

            def here(**changes: Any) -> str:
                return link(own_address, **unpaged(query) | changes)

            context = gathered if isinstance(gathered, dict) else {"view": gathered}
            if isinstance(query, AgentQuery):  # the page has a menu of agents
                context["agents"] = health.known_agents(db)
            return 200, template, frame | context | {"query": query, "here": here}

        @Route(f"GET {path}")
        async def handler(request: web.Request) -> web.Response:
            try:
                status, name, context = await read(request, lambda db: prepare(db, request))
                await recorded.fill(request, context.get("panels", {}).values())
                text = await read(request, lambda db: templates.get_template(name).render(context))
            except Unreadable as error:
                page = templates.get_template("unreadable.html")
                status, text = 503, page.render(_frame(request, section), counts={}, problem=str(error))
            return web.Response(text=text, status=status, content_type="text/html", headers=PAGE_HEADERS)

    return register


def _frame(request: web.Request, section: str) -> Context:
    host = request.app[HOST]
    return {
        "section": section,
        "holder": request[HOLDER],
        "may_order": may(request, "operator"),
        "signed_in": COOKIE in request.cookies,
        "history_problem": host.history.problem,
        "history_unsaved": host.history.unsaved,
        "damaged_files": host.history.damaged_files(),
        "settings_problem": host.settings_problem,
        "shadow": host.settings.shadow,
        "orders": orders_in_force(host),
        "setbacks": host.alerts.setbacks(),
    }


@Route("GET /static/{name}")
async def asset(request: web.Request) -> web.StreamResponse:
    if (name := request.match_info["name"]) not in ASSETS:
        raise web.HTTPNotFound
    return web.FileResponse(STATIC / name, headers={"Content-Type": ASSETS[name], "Cache-Control": "no-cache"})


@_page("/", "overview.html", "overview")
def overview(db: Database, request: web.Request, host: Host, query: Period) -> Context:
    (used,) = db.execute("SELECT EXISTS (SELECT 1 FROM runs) OR EXISTS (SELECT 1 FROM usage)").fetchone()
    view = views.overview_of(db, host, query)
    return {
        "view": view,
        "empty": not (used or view.open_incidents or view.kills),
        "heard": health.known_agents(db),
        "endpoint": host.settings.server.public_url or f"{request.scheme}://{request.host}{ROOT.get()}",
        "needs_token": bool(host.settings.server.tokens.holders),
    }


@_page("/runs", "runs.html", "runs")
def runs(db: Database, query: RunQuery) -> Context:
    return {"view": listing.find_runs(db, query), "orders_of_runs": listing.ORDERS}


@_page("/runs/{trace_id}", "run.html", "runs")
def run(db: Database, host: Host, trace_id: str, query: StepQuery) -> Context | None:
    view = views.run_of(db, host, trace_id, query)
    if view is None:
        return None
    span_id = next(
        (found.span_id for found in view.findings if found.span_id), view.steps[0].span_id if view.steps else ""
    )
    elsewhere = (host.settings.alerts.trace_url or "").replace("{trace_id}", view.run.trace_id)
    panel = recorded.panel_of(db, [(view.run.trace_id, view.run.run_id)])
    return {"view": view, "trace_url": elsewhere.replace("{span_id}", span_id), "panels": {"run": panel}}


@_page("/runs/{trace_id}/conversation", "whole.html", "runs")
def whole_conversation(db: Database, request: web.Request, trace_id: str, query: TranscriptQuery) -> Context | None:
    content_reader(request)  # a browser that has the reader's token is led to the sign-in page
    trace_id = trace_id.lower()
    run_id = latest_recorded(db, trace_id) if query.run is None else query.run
    panel = recorded.panel_of(db, [(trace_id, run_id)], "whole")
    return {"panels": {"whole": panel}} if panel else None


@_page("/sessions", "session.html", "runs")
def session(db: Database, query: SessionQuery) -> Context:
    wanted = RunQuery(where=[f"session={query.id}"], before=query.before, limit=SESSION_RUNS)
    view = listing.find_runs(db, wanted)
    panel = recorded.panel_of(db, [(run.trace_id, run.run_id) for run in sorted(view.runs, key=lambda run: run.start)])
    return {"view": view, "total": listing.session_total(db, query.id), "panels": {"session": panel}}


_page("/incidents", "incidents.html", "incidents")(audit.incidents)
_page("/incidents/{id}", "incident.html", "incidents")(views.incident_of)
_page("/audit", "audit.html", "audit")(audit.audit)
_page("/budgets", "budgets.html", "budgets")(views.budgets_of)
_page("/tools", "tools.html", "tools")(views.calls_of)


@_page("/silences", "silences.html", "silences")
def silences(host: Host) -> Context:
    return {"silences": list(host.alerts.silences.active), "failed": undelivered(host)}


@_page("/review", "review.html", "review")
def review(db: Database, query: Page) -> Context:
    view = views.unreviewed(db, query)
    return {"view": view, "panels": recorded.review_panels(db, view.kills)}


@_page("/agents", "agents.html", "agents")
def agents(db: Database, host: Host, query: AgentsQuery) -> Context:
    return {
        "view": views.agents_of(db, host, query),
        "lineages": versions.versions(db, VersionQuery(agent=query.agent, limit=query.versions)).lineages,
        "doctor": views.doctor_of(db, host, query),
    }


@_page("/costs", "costs.html", "costs")
def cost(db: Database, query: CostQuery) -> Context:
    width, points = costs.series(db, query, clock.now())
    return {
        "view": costs.breakdown(db, query),
        "groupings": costs.groupings(db).by[:MOST_TABS],
        "until": within(db, query).until,
        "advice": advice.advice(db, query),
        "points": points,
        "width": width,
    }


@_page("/costs/changes", "changes.html", "costs")
def cost_changes(db: Database, query: ChangeQuery) -> Context:
    return {"view": changes.changes(db, query), "groupings": costs.groupings(db).by[:MOST_TABS]}
