"""The API for silences, and for notifications that failed."""

import asyncio
import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field, field_validator

from spanwatch.alerts.delivery.outbox import Notification
from spanwatch.alerts.incidents.expected import SILENT_AGENT
from spanwatch.alerts.incidents.silences import MOST_SILENCES
from spanwatch.alerts.incidents.wording import name_of
from spanwatch.alerts.matching import check_match, patterns_of
from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.common.problems import suggestion
from spanwatch.common.section import Section
from spanwatch.control.records import Resend, Silence
from spanwatch.detectors.wording import count
from spanwatch.history.views import audit, health
from spanwatch.protocol.refusals import OPERATOR
from spanwatch.spans.patterns import fits
from spanwatch.streams.host import Host
from spanwatch.web.access import authored
from spanwatch.web.bodies import Words, as_json, new_id
from spanwatch.web.keys import HOST
from spanwatch.web.reading import read

MOST_VALUES = 20  # of one label
NAMED_IN_PREVIEW = 5
FIRST_TRY_SECONDS = 3  # for which a resend waits, so that it can say what became of it

routes = web.RouteTableDef()

Remark = Annotated[str, Field(max_length=500)]


class SilenceMatch(Section):
    match: dict[Annotated[str, Field(max_length=200)], str | list[str]] = Field(
        max_length=20, description="For each label a pattern, or a list of patterns of which one must fit."
    )

    @field_validator("match")
    @classmethod
    def _check(cls, match: dict[str, str | list[str]]) -> dict[str, str | list[str]]:
        if not match:
            raise ValueError("say what to silence; agent=* is everything")
        check_match(patterns := patterns_of(match))
        if max(map(len, patterns.values())) > MOST_VALUES:
            raise ValueError(f"a label takes at most {MOST_VALUES} values")
        return {label: values[0] if len(values) == 1 else values for label, values in patterns.items()}


class NewSilence(SilenceMatch):
    author: Words
    reason: Words
    seconds: float = Field(gt=0, le=366 * 86400)


class Preview(Struct):
    summary: str
    incidents: list[str]  # the ids of the firing ones that match


class Ending(Section):
    author: Remark = ""
    reason: Remark = ""


class ResendRequest(Section):
    ids: list[str] = []
    all: bool = False
    author: Remark = ""


class UndeliveredLine(Struct):
    id: str
    destination: str
    incident_id: str
    title: str
    error: str  # of its latest try
    tries: int
    time: float  # when it was given up, or else queued
    status: Literal["given up", "retrying", "queued"]  # queued: sent again, and not yet tried


class Resent(Struct, omit_defaults=True):
    ids: list[str]
    undelivered: list[UndeliveredLine]  # those that had not arrived a moment later
    problem: str = ""  # the same, in a sentence


class Dismissed(Struct):
    ids: list[str]


S = TypeVar("S", bound=SilenceMatch)


async def _selection(request: web.Request, model: type[S]) -> S:
    """Refuses a match that would not do what was meant."""
    body = await request.read()
    selection = await authored(request, model) if "author" in model.model_fields else model.model_validate_json(body)
    json.loads(body, object_pairs_hook=_refuse_repeats)
    context = request.app[HOST].context
    detectors = {*(plugin.name for plugin in context.plugins), *context.settings.detectors, OPERATOR, SILENT_AGENT}
    for pattern in _unmatched(selection, "detector", sorted(detectors)):
        hint = suggestion(pattern, detectors) or f"; the detectors are {', '.join(sorted(detectors))}"
        raise UserError(f"no detector is named {pattern!r}{hint}")
    return selection


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    """A JSON parser keeps only the last value of a key."""
    if len(dict(pairs)) < len(pairs):
        raise UserError('a key is given twice; for several values write a list, as in "agent": ["a", "b"]')


def _unmatched(selection: SilenceMatch, label: str, names: list[str]) -> Iterator[str]:
    for pattern in patterns_of(selection.match).get(label, ()):
        if not any(fits(name, pattern) for name in names):
            yield pattern


@routes.get("/api/silences")
async def list_silences(request: web.Request) -> web.Response:
    """The silences in force."""
    return as_json(sorted(request.app[HOST].alerts.silences.active, key=lambda silence: silence.until))


@routes.post("/api/silences/preview")
async def post_preview(request: web.Request) -> web.Response:
    """What a silence would match. Nothing is saved."""
    selection = await _selection(request, SilenceMatch)
    incidents = request.app[HOST].alerts.matched_by(selection.match)
    sentences = ["It matches no incident that is firing now."]
    if incidents:
        names = [name_of(incident) for incident in incidents[:NAMED_IN_PREVIEW]]
        rest = f", and {len(incidents) - len(names):,} more" if len(incidents) > len(names) else ""
        sentences = [f"It matches {count(len(incidents), 'firing incident')}: {'; '.join(names)}{rest}."]
    # Not a mistake for certain: the agent may be about to start.
    agents = [*await read(request, health.known_agents), *(incident.agent for incident in incidents)]
    for pattern in _unmatched(selection, "agent", agents):
        sentences.append(f"No agent named {pattern!r} has sent spans lately{suggestion(pattern, agents) or '.'}")
    return as_json(Preview(" ".join(sentences), [incident.id for incident in incidents]))


@routes.post("/api/silences")
async def post_silence(request: web.Request) -> web.Response:
    """Mute the alerts that match, for a while. Kills go on."""
    host, new, now = request.app[HOST], await _selection(request, NewSilence), clock.now()
    silence_id = new_id(request, 12)
    if given := host.alerts.silences.last_known(silence_id):
        return as_json(given, 201)
    if len(host.alerts.silences.active) >= MOST_SILENCES:
        raise UserError(f"{MOST_SILENCES} silences are in force: end some first")
    silence = Silence(id=silence_id, time=now, until=now + new.seconds, **new.model_dump(exclude={"seconds"}))
    await host.send(silence)
    return as_json(silence, 201)


@routes.post("/api/silences/{id}/end")
async def post_end(request: web.Request) -> web.Response:
    """End a silence early. Ending it again changes nothing."""
    host, ending, now = request.app[HOST], await authored(request, Ending), clock.now()
    if (silence := host.alerts.silences.last_known(request.match_info["id"])) is None:
        raise web.HTTPNotFound(text="no silence with this id is in force")
    if not silence.ended and silence.until > now:
        # Later than its start even if that was on a clock ahead of this one.
        later = max(now, silence.time + 0.001)
        silence = replace(silence, time=later, until=now, ended_by=ending.author, end_reason=ending.reason)
        await host.send(silence)
    return as_json(silence)


def undelivered(host: Host) -> list[UndeliveredLine]:
    return [_line(item) for item in host.alerts.outbox.undelivered()]


def _line(item: Notification) -> UndeliveredLine:
    message = item.message
    facts = (message.id, item.destination, message.incident_id, message.title, item.error, item.tries)
    if item.failed:
        return UndeliveredLine(*facts, item.failed, "given up")
    return UndeliveredLine(*facts, item.created, "retrying" if item.next_try else "queued")


@routes.get("/api/alerts/failed")
async def list_failed(request: web.Request) -> web.Response:
    """The notifications that have failed, whether they were given up or are still tried, the oldest first."""
    return as_json(undelivered(request.app[HOST]))


@routes.post("/api/alerts/resend")
async def post_resend(request: web.Request) -> web.Response:
    """Send notifications that were given up again, under the same ids. One that is on its way is left alone."""
    host = request.app[HOST]
    lines, author = await _chosen(request)
    given_up = [line for line in lines if line.status == "given up"]
    for line in given_up:
        # Two requests about one failure have the same id, and are logged once.
        await host.send(_request(line, f"{line.id} {line.time}", author))
    left = await _after_first_try(host, {line.id for line in lines})
    return as_json(Resent([line.id for line in given_up], left, _problem(left)), 202)


@routes.post("/api/alerts/dismiss")
async def post_dismiss(request: web.Request) -> web.Response:
    """Drop notifications that have failed, whether they were given up or are still tried."""
    lines, author = await _chosen(request)
    for line in lines:
        await request.app[HOST].send(_request(line, f"{line.id} dismissed", author, dismiss=True))
    return as_json(Dismissed([line.id for line in lines]), 202)


async def _chosen(request: web.Request) -> tuple[list[UndeliveredLine], str]:
    """The failed notifications that a request names, and its author."""
    host, wanted = request.app[HOST], await authored(request, ResendRequest)
    if bool(wanted.ids) == wanted.all:
        raise UserError("give either ids or all")
    lines = {line.id: line for line in undelivered(host)}
    ids = set(wanted.ids or lines)
    if gone := ids - lines.keys():
        for id in await read(request, lambda db: sorted(id for id in gone if not audit.was_resent(db, id))):
            raise web.HTTPNotFound(text=f"no failed notification has the id {id[:60]!r}")
    return [line for line in lines.values() if line.id in ids], wanted.author


def _request(line: UndeliveredLine, id: str, author: str, dismiss: bool = False) -> Resend:
    now = max(clock.now(), line.time)
    return Resend(
        id=id, notification_id=line.id, time=now, author=author, destination=line.destination, dismiss=dismiss
    )


def _problem(left: list[UndeliveredLine]) -> str:
    if not left:
        return ""
    reasons = (f"{line.destination}: {line.error}" for line in left if line.status != "queued")
    return f"{count(len(left), 'message')} did not arrive ({next(reasons, 'still in the queue')})."


async def _after_first_try(host: Host, ids: set[str]) -> list[UndeliveredLine]:
    deadline = time.monotonic() + FIRST_TRY_SECONDS
    while True:
        left = [line for line in undelivered(host) if line.id in ids]
        if time.monotonic() > deadline or all(line.status != "queued" for line in left):
            return left
        await asyncio.sleep(0.05)
