"""The API for silences, and for notifications that failed."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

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
from spanwatch.web.api.common import Remark, Words, attempts, new_id
from spanwatch.web.routes import HOST, Route, read

MOST_VALUES = 20  # of one label
NAMED_IN_PREVIEW = 5
FIRST_TRY_SECONDS = 3  # for which a resend waits, so that it can say what became of it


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
    ids: list[str] = Field([], description="From GET /api/alerts/failed.")
    all: bool = Field(False, description="All that have failed, in place of `ids`.")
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


async def _check_match(request: web.Request, selection: SilenceMatch) -> None:
    """Refuses a match that would not do what was meant."""
    json.loads(await request.read(), object_pairs_hook=_refuse_repeats)
    context = request.app[HOST].context
    detectors = {*(plugin.name for plugin in context.plugins), *context.settings.detectors, OPERATOR, SILENT_AGENT}
    for pattern in _unmatched(selection, "detector", sorted(detectors)):
        hint = suggestion(pattern, detectors) or f"; the detectors are {', '.join(sorted(detectors))}"
        raise UserError(f"no detector is named {pattern!r}{hint}")


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    """A JSON parser keeps only the last value of a key."""
    if len(dict(pairs)) < len(pairs):
        raise UserError('a key is given twice; for several values write a list, as in "agent": ["a", "b"]')


def _unmatched(selection: SilenceMatch, label: str, names: list[str]) -> Iterator[str]:
    for pattern in patterns_of(selection.match).get(label, ()):
        if not any(fits(name, pattern) for name in names):
            yield pattern


@Route("GET /api/silences")
async def list_silences(host: Host) -> list[Silence]:
    """The silences in force."""
    return sorted(host.alerts.silences.active, key=lambda silence: silence.until)


@Route("POST /api/silences/preview")
async def post_preview(request: web.Request, host: Host, selection: SilenceMatch) -> Preview:
    """What a silence would match. Nothing is saved."""
    await _check_match(request, selection)
    incidents = host.alerts.matched_by(selection.match)
    sentences = ["It matches no incident that is firing now."]
    if incidents:
        names = [name_of(incident) for incident in incidents[:NAMED_IN_PREVIEW]]
        rest = f", and {len(incidents) - len(names):,} more" if len(incidents) > len(names) else ""
        sentences = [f"It matches {count(len(incidents), 'firing incident')}: {'; '.join(names)}{rest}."]
    # Not a mistake for certain: the agent may be about to start.
    agents = [*await read(request, health.known_agents), *(incident.agent for incident in incidents)]
    for pattern in _unmatched(selection, "agent", agents):
        sentences.append(f"No agent named {pattern!r} has sent spans lately{suggestion(pattern, agents) or '.'}")
    return Preview(" ".join(sentences), [incident.id for incident in incidents])


@Route("POST /api/silences", status=201)
async def post_silence(request: web.Request, host: Host, new: NewSilence) -> Silence:
    """Mute the alerts that match, for a while. Kills go on."""
    await _check_match(request, new)
    silence_id, now = new_id(request, 12), clock.now()
    if given := host.alerts.silences.last_known(silence_id):
        return given
    if len(host.alerts.silences.active) >= MOST_SILENCES:
        raise UserError(f"{MOST_SILENCES} silences are in force: end some first")
    silence = Silence(id=silence_id, time=now, until=now + new.seconds, **new.model_dump(exclude={"seconds"}))
    await host.send(silence)
    return silence


@Route("POST /api/silences/{id}/end")
async def post_end(host: Host, id: str, ending: Ending) -> Silence:
    """End a silence early. Ending it again changes nothing."""
    if (silence := host.alerts.silences.last_known(id)) is None:
        raise web.HTTPNotFound(text="no silence with this id is in force")
    if not silence.ended and silence.until > (now := clock.now()):
        # Later than its start even if that was on a clock ahead of this one.
        later = max(now, silence.time + 0.001)
        silence = replace(silence, time=later, until=now, ended_by=ending.author, end_reason=ending.reason)
        await host.send(silence)
    return silence


@Route("GET /api/alerts/failed")
def undelivered(host: Host) -> list[UndeliveredLine]:
    """The notifications that have failed, whether they were given up or are still tried, the oldest first."""
    return [_line(item) for item in host.alerts.outbox.undelivered()]


def _line(item: Notification) -> UndeliveredLine:
    message = item.message
    facts = (message.id, item.destination, message.incident_id, message.title, item.error, item.tries)
    if item.failed:
        return UndeliveredLine(*facts, item.failed, "given up")
    return UndeliveredLine(*facts, item.created, "retrying" if item.next_try else "queued")


@Route("POST /api/alerts/resend", status=202)
async def post_resend(request: web.Request, host: Host, wanted: ResendRequest) -> Resent:
    """Send notifications that were given up again, under the same ids. One that is on its way is left alone."""
    lines = await _chosen(request, wanted)
    given_up = [line for line in lines if line.status == "given up"]
    for line in given_up:
        # Two requests about one failure have the same id, and are logged once.
        await host.send(_request(line, f"{line.id} {line.time}", wanted.author))
    ids = {line.id for line in lines}
    async for _ in attempts(FIRST_TRY_SECONDS):
        left = [line for line in undelivered(host) if line.id in ids]
        if all(line.status != "queued" for line in left):
            break
    return Resent([line.id for line in given_up], left, _problem(left))


@Route("POST /api/alerts/dismiss", status=202)
async def post_dismiss(request: web.Request, host: Host, wanted: ResendRequest) -> Dismissed:
    """Drop notifications that have failed, whether they were given up or are still tried."""
    lines = await _chosen(request, wanted)
    for line in lines:
        await host.send(_request(line, f"{line.id} dismissed", wanted.author, dismiss=True))
    return Dismissed([line.id for line in lines])


async def _chosen(request: web.Request, wanted: ResendRequest) -> list[UndeliveredLine]:
    """The failed notifications that a request names."""
    if bool(wanted.ids) == wanted.all:
        raise UserError("give either ids or all")
    lines = {line.id: line for line in undelivered(request.app[HOST])}
    ids = set(wanted.ids or lines)
    if gone := ids - lines.keys():
        for id in await read(request, lambda db: sorted(id for id in gone if not audit.was_resent(db, id))):
            raise web.HTTPNotFound(text=f"no failed notification has the id {id[:60]!r}")
    return [line for line in lines.values() if line.id in ids]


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
