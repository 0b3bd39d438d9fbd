"""The API by which an operator accepts a change as the new normal."""

import asyncio
import time

from aiohttp import web
from pydantic import Field

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.common.section import Section
from spanwatch.history.views.incident import incident_with
from spanwatch.web.access import authored
from spanwatch.web.api import views
from spanwatch.web.bodies import Words, as_json
from spanwatch.web.keys import HOST
from spanwatch.web.reading import read

END_SECONDS = 10  # for which a request waits, so that whoever reads next finds the incident ended

routes = web.RouteTableDef()


class Acceptance(Section):
    author: Words
    reason: str = Field(default="", max_length=500)


@routes.post("/api/incidents/{id}/accept")
async def post_acceptance(request: web.Request) -> web.Response:
    """Accept the change that an incident tells of as the new normal. Accepting it again changes nothing."""
    host, new, incident_id = request.app[HOST], await authored(request, Acceptance), request.match_info["id"]
    view = await read(request, lambda db: views.incident_of(db, host, incident_id))
    if view is None:
        raise web.HTTPNotFound(text="no incident has this id")
    incident = view.incident
    if view.acceptable:
        await host.send(view.findings[0].acceptance(new.author, new.reason, clock.now()))
    elif incident.status == "firing" and not incident.new_normal:
        raise UserError("this incident tells of no change that could become the new normal, but you can silence it")
    elif not incident.new_normal:
        raise web.HTTPConflict(text="this incident has ended already")
    deadline = time.monotonic() + END_SECONDS
    while incident.status == "firing" and not incident.new_normal and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
        latest = await read(request, lambda db: incident_with(db, incident_id))
        incident = latest or incident
    return as_json(incident, 200 if incident.new_normal else 202)
