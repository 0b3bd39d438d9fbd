"""What people say of findings: that one was right or wrong, or that a change is the new normal."""

import asyncio
from typing import Literal
from weakref import WeakValueDictionary

from aiohttp import web
from pydantic import Field

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.common.section import Section
from spanwatch.control.records import FindingRecord, Incident, Verdict
from spanwatch.history.views import kills
from spanwatch.history.views.incident import incident_with
from spanwatch.streams.host import Host
from spanwatch.web.api.common import Remark, Words, attempts, stored
from spanwatch.web.api.views import incident_of
from spanwatch.web.routes import Route, as_json, read

END_SECONDS = 10  # for which a request waits, so that whoever reads next finds the incident ended
_VERDICTS = {True: "right", False: "wrong", None: "none"}

_judging = WeakValueDictionary[str, asyncio.Lock]()  # by finding


class NewVerdict(Section):
    finding_id: Words
    right: bool | None = Field(description="null takes the verdict back.")
    author: Words
    seen: Literal["right", "wrong", "none"] | None = Field(
        default=None, description="The verdict that you last saw. If someone else has changed it since, you get a 409."
    )


class Acceptance(Section):
    author: Words
    reason: Remark = ""


@Route("POST /api/verdicts", status=201)
async def post_verdict(request: web.Request, host: Host, new: NewVerdict) -> Verdict:
    """Mark a finding or a kill right or wrong, or take that back. Saying the same again changes nothing."""
    async with _judging.setdefault(new.finding_id, asyncio.Lock()):
        known = await read(request, lambda db: kills.with_ids(db, [new.finding_id]))
        found = kills.of_type(FindingRecord, known)
        if not found:
            raise web.HTTPNotFound(text="no finding has this id")
        earlier = kills.of_type(Verdict, known)
        standing = kills.verdicts_among(known).get(new.finding_id)
        if earlier and standing == new.right:
            return earlier[-1]
        if standing is not None and new.seen not in (None, _VERDICTS[standing]) and earlier[-1].author != new.author:
            news = f"meanwhile, {earlier[-1].author} has marked this {_VERDICTS[standing]}"
            raise web.HTTPConflict(text=f"{news}. Send yours again to overrule that")
        # Later than the one that it replaces, even if that was given on a clock ahead of this one.
        now = max([clock.now(), *(one.time + 0.001 for one in earlier)])
        verdict = found[-1].verdict(new.right, new.author, now)
        await host.send(verdict)
        await stored(request, verdict.finding_id, verdict.time)
        return verdict


@Route("POST /api/incidents/{id}/accept", others={202: "Accepted, and the incident has not ended yet."})
async def post_acceptance(request: web.Request, host: Host, id: str, new: Acceptance) -> Incident | web.Response:
    """Accept the change that an incident tells of as the new normal. Accepting it again changes nothing."""
    view = await read(request, lambda db: incident_of(db, host, id))
    if view is None:
        raise web.HTTPNotFound(text="no incident has this id")
    incident = view.incident
    if view.acceptable:
        await host.send(view.findings[0].acceptance(new.author, new.reason, clock.now()))
    elif incident.status == "firing" and not incident.new_normal:
        raise UserError("this incident tells of no change that could become the new normal, but you can silence it")
    elif not incident.new_normal:
        raise web.HTTPConflict(text="this incident has ended already")
    async for _ in attempts(END_SECONDS):
        latest = await read(request, lambda db: incident_with(db, id))
        incident = latest or incident
        if incident.status != "firing" or incident.new_normal:
            break
    return as_json(incident, 200 if incident.new_normal else 202)
