"""The JSON API over history."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar
from weakref import WeakValueDictionary

import msgspec
from aiohttp import web
from msgspec import Struct
from pydantic import BaseModel, Field

from spanwatch.common import clock
from spanwatch.common.section import Section
from spanwatch.content import values
from spanwatch.control.records import Erasure, FindingRecord, Verdict, digest
from spanwatch.detectors.builtin.budget.accounts import SessionAccount
from spanwatch.history.store import erasure, records
from spanwatch.history.store.database import Database
from spanwatch.history.store.schema import label
from spanwatch.history.views import advice, audit, changes, costs, health, kills, listing, versions
from spanwatch.history.views.detail import RunDetail
from spanwatch.history.views.incident import IncidentDetail
from spanwatch.history.views.overview import Overview
from spanwatch.history.views.query import (
    AgentQuery,
    ChangeQuery,
    CostQuery,
    HealthQuery,
    Page,
    Period,
    RunQuery,
    StepQuery,
    VersionQuery,
    Window,
)
from spanwatch.streams.host import Host
from spanwatch.web.access import authored
from spanwatch.web.api import views
from spanwatch.web.bodies import Words, as_json
from spanwatch.web.budgets import BudgetList, BudgetQuery, budgets_of
from spanwatch.web.keys import HOST
from spanwatch.web.reading import parameters, read

T = TypeVar("T")
View = Callable[[Database, web.Request, Any], T]

STORE_SECONDS = 45
JUDGING = web.AppKey("judging", WeakValueDictionary[str, asyncio.Lock])  # by finding
_VERDICTS = {True: "right", False: "wrong", None: "none"}

routes = web.RouteTableDef()
VIEWS: dict[str, View[Any]] = {}  # by path: their annotations describe the API


class NewVerdict(Section):
    finding_id: Words
    right: bool | None = Field(description="null takes the verdict back.")
    author: Words
    seen: Literal["right", "wrong", "none"] | None = Field(
        default=None, description="The verdict that you last saw. If someone else has changed it since, you get a 409."
    )


class NewErasure(Section):
    dimension: Words = Field(description='Such as "user" or "tenant".')
    value: Annotated[str, Field(min_length=1, max_length=2000)]
    author: Words


class Erased(Struct):
    id: str
    runs: int  # stored runs that had the value
    done: bool  # if not, the order is durable, and history has yet to reach it


class CallList(Struct):
    calls: list[health.CallHealth]


def _view(path: str) -> Callable[[View[T]], View[T]]:
    """Serves a function of a snapshot, the request and its parameters. None is a 404."""

    def register(view: View[T]) -> View[T]:
        async def handler(request: web.Request) -> web.Response:
            query: BaseModel = parameters(request, view.__annotations__["query"])
            body = await read(request, lambda db: msgspec.json.encode(view(db, request, query)))
            if body == b"null":
                raise web.HTTPNotFound(text="not found: it is not stored yet, has expired, or was erased")
            return web.Response(body=body, content_type="application/json")

        handler.__doc__ = view.__doc__
        VIEWS[path] = view
        routes.get(path)(handler)
        return view

    return register


@_view("/api/overview")
def get_overview(db: Database, request: web.Request, query: Period) -> Overview:
    """Live runs, spend, open incidents, kills and the money that they saved."""
    return views.overview_of(db, request.app[HOST], Window(since=query.since))


@_view("/api/runs")
def get_runs(db: Database, request: web.Request, query: RunQuery) -> listing.RunList:
    """Runs by search or filter, sorted, counted and in pages. For a session's, ask `where=session=ID`."""
    return listing.find_runs(db, query)


@_view("/api/runs/{trace_id}")
def get_run(db: Database, request: web.Request, query: StepQuery) -> RunDetail | None:
    """One run, with its steps, findings, kills and receipts."""
    return views.run_of(db, request.app[HOST], request.match_info["trace_id"], query)


@_view("/api/costs")
def get_costs(db: Database, request: web.Request, query: CostQuery) -> costs.Breakdown:
    """The cost of closed runs, in rows that add up to the total."""
    return costs.breakdown(db, query)


@_view("/api/costs/changes")
def get_cost_changes(db: Database, request: web.Request, query: ChangeQuery) -> changes.Changes:
    """A period's cost beside that of the period before, with the largest change first."""
    return changes.changes(db, query)


@_view("/api/costs/groupings")
def get_groupings(db: Database, request: web.Request, query: Section) -> costs.Groupings:
    """What costs can be grouped by."""
    return costs.groupings(db)


@_view("/api/advice")
def get_advice(db: Database, request: web.Request, query: Window) -> advice.AdviceList:
    """Changes that would have saved each agent money, largest first."""
    return advice.advice(db, query)


@_view("/api/budgets")
def get_budgets(db: Database, request: web.Request, query: BudgetQuery) -> BudgetList:
    """What each daily, monthly and session budget has left."""
    return budgets_of(request.app[HOST], query)


@_view("/api/agents")
def get_agents(db: Database, request: web.Request, query: HealthQuery) -> views.AgentList:
    """Each agent's rates and percentiles, beside its baselines."""
    return views.agents_of(db, request.app[HOST], query)


@_view("/api/versions")
def get_versions(db: Database, request: web.Request, query: VersionQuery) -> versions.VersionList:
    """Each agent's agent and prompt versions, newest first, each beside the one before."""
    return versions.versions(db, query)


@_view("/api/tools")
def get_tools(db: Database, request: web.Request, query: HealthQuery) -> CallList:
    """Each tool's and model's rates and percentiles, beside the week before."""
    return CallList(health.calls(db, query, query.limit))


@_view("/api/doctor")
def get_doctor(db: Database, request: web.Request, query: AgentQuery) -> views.Doctor:
    """What each agent's latest spans lack, and which detectors that leaves blind."""
    return views.doctor_of(db, request.app[HOST], query.agent)


@_view("/api/incidents")
def get_incidents(db: Database, request: web.Request, query: Page) -> audit.IncidentList:
    """Incidents, newest first."""
    return audit.incidents(db, query)


@_view("/api/incidents/{id}")
def get_incident(db: Database, request: web.Request, query: Section) -> IncidentDetail | None:
    """One incident, with its chart, its latest runs and findings, the silences that match it and what it holds back."""
    return views.incident_of(db, request.app[HOST], request.match_info["id"])


@_view("/api/audit")
def get_audit(db: Database, request: web.Request, query: Page) -> audit.Audit:
    """Every signal, sent or withheld, and every order, silence, acceptance and erasure, newest first."""
    return audit.audit(db, query)


@_view("/api/review")
def get_review(db: Database, request: web.Request, query: Page) -> kills.KillPage:
    """The kills, sent or withheld, that nobody has yet marked right or wrong."""
    return kills.recent_kills(db, query, unreviewed=True)


@_view("/api/verdicts")
def get_verdicts(db: Database, request: web.Request, query: Section) -> kills.Verdicts:
    """The latest verdict on each finding."""
    return kills.verdicts(db)


@routes.post("/api/verdicts")
async def post_verdict(request: web.Request) -> web.Response:
    """Mark a finding or a kill right or wrong, or take that back. Saying the same again changes nothing."""
    new = await authored(request, NewVerdict)
    async with request.app[JUDGING].setdefault(new.finding_id, asyncio.Lock()):
        return await _judge(request, new)


async def _judge(request: web.Request, new: NewVerdict) -> web.Response:
    known = await read(request, lambda db: kills.with_ids(db, [new.finding_id]))
    found = kills.of_type(FindingRecord, known)
    if not found:
        raise web.HTTPNotFound(text="no finding has this id")
    earlier = kills.of_type(Verdict, known)
    standing = kills.verdicts_among(known).get(new.finding_id)
    if earlier and standing == new.right:
        return as_json(earlier[-1], 201)
    if standing is not None and new.seen not in (None, _VERDICTS[standing]) and earlier[-1].author != new.author:
        news = f"meanwhile, {earlier[-1].author} has marked this {_VERDICTS[standing]}"
        raise web.HTTPConflict(text=f"{news}. Send yours again to overrule that")
    # Later than the one that it replaces, even if that was given on a clock ahead of this one.
    now = max([clock.now(), *(one.time + 0.001 for one in earlier)])
    verdict = found[-1].verdict(new.right, new.author, now)
    await request.app[HOST].send(verdict)
    await _stored(request, verdict.finding_id, verdict.time)
    return as_json(verdict, 201)


@routes.post("/api/erasures")
async def post_erasure(request: web.Request) -> web.Response:
    """Erase what is stored of the runs that have had a value of a dimension until now."""
    new = await authored(request, NewErasure)
    value = values.label(new.value)  # as intake stored it
    count = "SELECT count(*) FROM labels JOIN catalog ON id = run WHERE label = ?"
    (runs,) = await read(request, lambda db: db.execute(count, (label(new.dimension, value),)).fetchone())
    traces, sessions = _in_use(request.app[HOST])
    linked = await read(request, lambda db: erasure.linked(db, new.dimension, value, traces, sessions))
    order = Erasure(
        id=secrets.token_hex(8),
        dimension=new.dimension,
        digest=digest(new.dimension, value),
        author=new.author,
        time=clock.now(),
        linked=linked,
    )
    await request.app[HOST].send(order)
    done = await _stored(request, order.id, order.time)
    return as_json(Erased(order.id, runs, done), 200 if done else 202)


def _in_use(host: Host) -> tuple[set[str], set[str]]:
    """The traces and the sessions that orders, signals and budgets name without saying whose they are."""
    orders = list(host.orders.commands())
    traces = {each.trace_id for each in orders} | {signal.trace_id for signal in host.signals.by_id.values()}
    accounts = {subject for detector, _, subject in host.published if detector == SessionAccount.name}
    return traces, accounts | {order.session for order in orders}


async def _stored(request: web.Request, id: str, sent: float) -> bool:
    """Waits for history to have a record, so that whoever reads next sees its effect."""
    deadline = time.monotonic() + STORE_SECONDS
    while not await read(request, lambda db: records.load(db, "id = ? AND time >= ?", (id, sent))):
        if time.monotonic() > deadline or request.app[HOST].history.problem:
            return False
        await asyncio.sleep(0.1)
    return True
