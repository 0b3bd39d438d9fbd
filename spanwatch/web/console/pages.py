"""The console's routes. Each gathers its views from one snapshot, and renders them off the event loop.

What they take from the host, which the loop goes on changing, they copy in one step under the GIL.
"""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from aiohttp import web
from pydantic import BaseModel, Field

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.common.section import Section
from spanwatch.history.store.database import Database
from spanwatch.history.store.recordings import latest_recorded
from spanwatch.history.views import advice, audit, changes, costs, health, kills, listing, paging, versions
from spanwatch.history.views.query import (
    ChangeQuery,
    CostQuery,
    HealthQuery,
    Page,
    Period,
    RunQuery,
    StepQuery,
    TranscriptQuery,
    VersionQuery,
    Window,
)
from spanwatch.history.views.sums import end_of
from spanwatch.streams.archive import Unreadable
from spanwatch.web.access import content_reader, holder_of, may
from spanwatch.web.api import views
from spanwatch.web.api.alerts import undelivered
from spanwatch.web.budgets import BudgetQuery, budgets_of
from spanwatch.web.console import recorded
from spanwatch.web.console.links import ROOT, link, unpaged
from spanwatch.web.console.rendering import STATIC, templates
from spanwatch.web.console.responses import html_response
from spanwatch.web.keys import HOST
from spanwatch.web.prefix import prefix_of
from spanwatch.web.reading import parameters, read
from spanwatch.web.sessions import COOKIE

Context = dict[str, Any]
Gather = Callable[[Database, web.Request, Any], Context | None]

ASSET_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
ASSETS = {file.name: ASSET_TYPES[file.suffix] for file in STATIC.iterdir() if file.suffix in ASSET_TYPES}
SESSION_RUNS = 200
MOST_TABS = 40

routes = web.RouteTableDef()


class SessionQuery(Section):
    id: str = Field(min_length=1)
    before: int | None = Field(default=None, ge=0, lt=2**63)


class AgentsQuery(HealthQuery):
    versions: int = Field(default=5, ge=1, le=5000)


def _page(path: str, template: str, section: str) -> Callable[[Gather], Gather]:
    """Serves what a function gathers from a snapshot, the request and its parameters. None is a 404.

    What it gathers under `panels` is filled with recordings, for those who may read them.
    """

    def register(gather: Gather) -> Gather:
        model: type[BaseModel] = gather.__annotations__["query"]

        def prepare(db: Database, request: web.Request) -> tuple[int, str, Context]:
            counts = {"incidents": audit.count_firing(db), "review": kills.count_unreviewed(db, 100)}
            frame = _frame(request, section) | {"counts": counts}
            try:
                query = parameters(request, model, strict=False)  # mail and chat add their own to links
                context = gather(db, request, query)
            except UserError as error:
                return 400, "problem.html", frame | {"problem": str(error)}
            if context is None:
                return 404, "problem.html", frame | {"problem": ""}

            own_address = path.format_map({name: quote(value, safe="") for name, value in request.match_info.items()})

            def here(**changes: Any) -> str:
                return link(own_address, **unpaged(query) | changes)

            return 200, template, frame | context | {"query": query, "here": here}

        async def handler(request: web.Request) -> web.Response:
            ROOT.set(prefix_of(request))
            try:
                status, name, context = await read(request, lambda db: prepare(db, request))
                await recorded.fill(request, context.get("panels", {}).values())
                text = await read(request, lambda db: templates.get_template(name).render(context))
            except Unreadable as error:
                page = templates.get_template("unreadable.html")
                status, text = 503, page.render(_frame(request, section), counts={}, problem=str(error))
            return html_response(text, status)

        routes.get(path)(handler)
        return gather

    return register


def _frame(request: web.Request, section: str) -> Context:
    host = request.app[HOST]
    return {
        "section": section,
        "holder": holder_of(request),
        "may_order": may(request, "operator"),
        "signed_in": COOKIE in request.cookies,
        "history_problem": host.history.problem,
        "history_unsaved": host.history.unsaved,
        "damaged_files": host.history.damaged_files(),
        "settings_refusal": host.settings_refusal,
        "shadow": host.settings.shadow,
        "orders": views.orders_in_force(host),
        "setbacks": host.alerts.setbacks(),
    }


@routes.get("/static/{name}")
async def asset(request: web.Request) -> web.FileResponse:
    if (name := request.match_info["name"]) not in ASSETS:
        raise web.HTTPNotFound
    return web.FileResponse(STATIC / name, headers={"Content-Type": ASSETS[name], "Cache-Control": "no-cache"})


@_page("/", "overview.html", "overview")
def overview(db: Database, request: web.Request, query: Period) -> Context:
    host = request.app[HOST]
    (used,) = db.execute("SELECT EXISTS (SELECT 1 FROM runs) OR EXISTS (SELECT 1 FROM usage)").fetchone()
    view = views.overview_of(db, host, Window(since=query.since))
    return {
        "view": view,
        "empty": not (used or view.open_incidents or view.kills),
        "heard": health.known_agents(db),
        "endpoint": host.settings.server.public_url or f"{request.scheme}://{request.host}{ROOT.get()}",
        "needs_token": bool(host.settings.server.tokens.holders),
    }


@_page("/runs", "runs.html", "runs")
def runs(db: Database, request: web.Request, query: RunQuery) -> Context:
    return {"view": listing.find_runs(db, query), "orders_of_runs": paging.ORDERS, "agents": health.known_agents(db)}


@_page("/runs/{trace_id}", "run.html", "runs")
def run(db: Database, request: web.Request, query: StepQuery) -> Context | None:
    host = request.app[HOST]
    view = views.run_of(db, host, request.match_info["trace_id"], query)
    if view is None:
        return None
    span_id = next(
        (found.span_id for found in view.findings if found.span_id), view.steps[0].span_id if view.steps else ""
    )
    elsewhere = (host.settings.alerts.trace_url or "").replace("{trace_id}", view.run.trace_id)
    panel = recorded.panel_of(db, [(view.run.trace_id, view.run.run_id)])
    return {"view": view, "trace_url": elsewhere.replace("{span_id}", span_id), "panels": {"run": panel}}


@_page("/runs/{trace_id}/conversation", "whole.html", "runs")
def whole_conversation(db: Database, request: web.Request, query: TranscriptQuery) -> Context | None:
    content_reader(request)  # a browser that has the reader's token is led to the sign-in page
    trace_id = request.match_info["trace_id"].lower()
    run_id = latest_recorded(db, trace_id) if query.run is None else query.run
    panel = recorded.panel_of(db, [(trace_id, run_id)], "whole")
    return {"panels": {"whole": panel}} if panel else None


@_page("/sessions", "session.html", "runs")
def session(db: Database, request: web.Request, query: SessionQuery) -> Context:
    wanted = RunQuery(where=[f"session={query.id}"], before=query.before, limit=SESSION_RUNS)
    view = listing.find_runs(db, wanted)
    panels = {"session": recorded.session_panel(db, view.runs)}
    return {"view": view, "total": listing.session_total(db, query.id), "panels": panels}


@_page("/incidents", "incidents.html", "incidents")
def incidents(db: Database, request: web.Request, query: Page) -> Context:
    return {"view": audit.incidents(db, query)}


@_page("/incidents/{id}", "incident.html", "incidents")
def incident(db: Database, request: web.Request, query: Section) -> Context | None:
    view = views.incident_of(db, request.app[HOST], request.match_info["id"])
    return {"view": view} if view else None


@_page("/silences", "silences.html", "silences")
def silences(db: Database, request: web.Request, query: Section) -> Context:
    host = request.app[HOST]
    return {"silences": list(host.alerts.silences.active), "failed": undelivered(host)}


@_page("/review", "review.html", "review")
def review(db: Database, request: web.Request, query: Page) -> Context:
    view = kills.recent_kills(db, query, unreviewed=True)
    return {"view": view, "panels": recorded.review_panels(db, view.kills)}


@_page("/audit", "audit.html", "audit")
def audit_log(db: Database, request: web.Request, query: Page) -> Context:
    return {"view": audit.audit(db, query)}


@_page("/agents", "agents.html", "agents")
def agents(db: Database, request: web.Request, query: AgentsQuery) -> Context:
    host = request.app[HOST]
    return {
        "view": views.agents_of(db, host, query),
        "lineages": versions.versions(db, VersionQuery(agent=query.agent, limit=query.versions)).lineages,
        "doctor": views.doctor_of(db, host, query.agent),
        "agents": health.known_agents(db),
    }


@_page("/tools", "tools.html", "tools")
def tools(db: Database, request: web.Request, query: HealthQuery) -> Context:
    return {"calls": health.calls(db, query, query.limit), "agents": health.known_agents(db)}


@_page("/costs", "costs.html", "costs")
def cost(db: Database, request: web.Request, query: CostQuery) -> Context:
    width, points = costs.series(db, query, clock.now())
    return {
        "view": costs.breakdown(db, query),
        "groupings": costs.groupings(db).by[:MOST_TABS],
        "until": end_of(db, query),
        "advice": advice.advice(db, query),
        "points": points,
        "width": width,
        "agents": health.known_agents(db),
    }


@_page("/costs/changes", "changes.html", "costs")
def cost_changes(db: Database, request: web.Request, query: ChangeQuery) -> Context:
    return {
        "view": changes.changes(db, query),
        "groupings": costs.groupings(db).by[:MOST_TABS],
        "agents": health.known_agents(db),
    }


@_page("/budgets", "budgets.html", "budgets")
def budgets(db: Database, request: web.Request, query: BudgetQuery) -> Context:
    return {"view": budgets_of(request.app[HOST], query)}
