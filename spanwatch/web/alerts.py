"""The API for silences, and for notifications that failed."""

import secrets
from typing import Annotated

import msgspec
from aiohttp import web
from pydantic import Field, field_validator

from spanwatch import clock
from spanwatch.alerts.incidents.silences import MOST_SILENCES
from spanwatch.alerts.matching import check_match
from spanwatch.errors import UserError
from spanwatch.records import Resend, Silence
from spanwatch.section import Section
from spanwatch.streams.host import Host
from spanwatch.web.bodies import Words, as_json
from spanwatch.web.keys import HOST

routes = web.RouteTableDef()


class NewSilence(Section):
    author: Words
    reason: Words
    seconds: float = Field(gt=0, le=366 * 86400)
    match: dict[Annotated[str, Field(max_length=200)], str] = Field(max_length=20)

    @field_validator("match")
    @classmethod
    def _check(cls, match: dict[str, str]) -> dict[str, str]:
        if not match:
            raise ValueError("say what to silence; agent=* is everything")
        check_match({label: [pattern] for label, pattern in match.items()})
        return match


class Ending(Section):
    author: Annotated[str, Field(max_length=500)] = ""


class ResendRequest(Section):
    ids: list[str] = []
    all: bool = False


async def add_silence(host: Host, new: NewSilence) -> Silence:
    if len(host.alerts.silences.active) >= MOST_SILENCES:
        raise UserError(f"{MOST_SILENCES} silences are in force: end some first")
    now = clock.now()
    silence = Silence(
        id=secrets.token_hex(6),
        author=new.author,
        reason=new.reason,
        time=now,
        until=now + new.seconds,
        match=new.match,
    )
    await host.send(silence)
    return silence


async def end_silence(host: Host, silence_id: str, author: str = "") -> Silence:
    if (silence := host.alerts.silences.get(silence_id)) is None:
        raise web.HTTPNotFound(text="no silence with this id is in force")
    now = clock.now()
    # Later than its start even if that was on a clock ahead of this one.
    ended = msgspec.structs.replace(silence, time=max(now, silence.time + 0.001), until=now, ended_by=author)
    await host.send(ended)
    return ended


@routes.get("/api/silences")
async def list_silences(request: web.Request) -> web.Response:
    """The silences in force."""
    return as_json(sorted(request.app[HOST].alerts.silences.active, key=lambda silence: silence.until))


@routes.post("/api/silences")
async def post_silence(request: web.Request) -> web.Response:
    """Mute the alerts that match, for a while. Kills go on."""
    return as_json(await add_silence(request.app[HOST], NewSilence.model_validate_json(await request.read())), 201)


@routes.post("/api/silences/{id}/end")
async def post_end(request: web.Request) -> web.Response:
    """End a silence early."""
    author = Ending.model_validate_json(await request.read() or b"{}").author
    return as_json(await end_silence(request.app[HOST], request.match_info["id"], author))


@routes.get("/api/alerts/failed")
async def list_failed(request: web.Request) -> web.Response:
    """The notifications that were given up, the oldest first."""
    return as_json(
        [
            {
                "id": key,
                "destination": item.destination,
                "incident_id": item.message.incident_id,
                "title": item.message.title,
                "error": item.error,
                "tries": item.tries,
                "time": item.failed,
            }
            for key, item in request.app[HOST].alerts.outbox.failed.items()
        ]
    )


@routes.post("/api/alerts/resend")
async def post_resend(request: web.Request) -> web.Response:
    """Send failed notifications again, under the same ids."""
    host, wanted = request.app[HOST], ResendRequest.model_validate_json(await request.read())
    failed = host.alerts.outbox.failed
    if bool(wanted.ids) == wanted.all:
        raise UserError("give either ids or all")
    if unknown := set(wanted.ids) - failed.keys():
        raise web.HTTPNotFound(text=f"no failed notification has the id {min(unknown)[:60]!r}")
    items = sorted((failed[key] for key in set(wanted.ids or failed)), key=lambda item: item.order)
    orders = [
        Resend(id=secrets.token_hex(8), notification_id=item.message.id, time=max(clock.now(), item.failed))
        for item in items
    ]
    for order in orders:
        await host.send(order)
    return as_json({"ids": [order.notification_id for order in orders]}, 202)
