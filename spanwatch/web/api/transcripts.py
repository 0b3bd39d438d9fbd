"""Takes recordings from agents, and gives them to those who may read content."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.control.records import ContentRead
from spanwatch.history.store.database import Database
from spanwatch.history.store.recordings import latest_recorded, transcript_of
from spanwatch.history.views.query import TranscriptQuery
from spanwatch.recording.parts import RecordingPart, decode_part
from spanwatch.recording.transcript import Transcript
from spanwatch.transcripts.conversation import ConversationView, converse
from spanwatch.transcripts.otlp import as_otlp
from spanwatch.web.access import content_reader
from spanwatch.web.agents.signals import checked_trace_id
from spanwatch.web.routes import HOST, Route, read

WATCH_SECONDS = 12 * 3600.0  # how long one entry in the audit log stands for a page that stays open
MOST_NOTED = 10_000

_noted: dict[tuple[str, str, str], float] = {}  # when, by reader, trace and run


@Route("POST /v1/recordings", status=204, body=RecordingPart)
async def post_recording(request: web.Request) -> web.Response:
    """A masked part of a flagged run's content."""
    try:
        part = decode_part(await request.read())
    except ValueError as error:
        raise UserError(str(error)) from None
    part.time, part.judge_reason = clock.now(), ""
    await request.app[HOST].record(part)
    return web.Response(status=204)


@Route("GET /api/runs/{trace_id}/transcript", allow_head=False)
async def get_transcript(request: web.Request, trace_id: str, query: TranscriptQuery) -> ConversationView:
    """A recorded run as a conversation. It needs the operator's or the content token, and goes in the audit log."""
    transcript = await _asked_for(request, trace_id, query.run)
    return await read(request, lambda db: converse([transcript]))


@Route("GET /api/runs/{trace_id}/otlp", allow_head=False)
async def get_otlp(request: web.Request, trace_id: str, query: TranscriptQuery) -> dict[str, Any]:
    """A recorded run as an OTLP/JSON request, empty once its steps have expired. It is guarded as the transcript is."""
    transcript = await _asked_for(request, trace_id, query.run)
    return await read(request, lambda db: as_otlp(db, transcript))


async def _asked_for(request: web.Request, trace_id: str, run_id: str | None) -> Transcript:
    for transcript in await read_transcripts(request, [(checked_trace_id(trace_id), run_id)]):
        return transcript
    raise web.HTTPNotFound(text="no recording: the run was not flagged or recorded, or it has expired or was erased")


async def read_transcripts(
    request: web.Request, runs: Sequence[tuple[str, str | None]], watching: bool = False
) -> list[Transcript]:
    """The one way to content. It checks the token, and gives nothing that it could not note in the audit log.

    Each run is the id of a trace and that of its run, where None stands for the latest that is recorded.
    `watching` says that an open page is updating itself. That needs no entry if the same reader has a recent one.
    """
    author = content_reader(request)

    def view(db: Database) -> list[Transcript]:
        named = [(trace, latest_recorded(db, trace) if run is None else run) for trace, run in runs]
        return [transcript for run in named if (transcript := transcript_of(db, *run))]

    transcripts, now = await read(request, view), clock.now()
    reads = [(author, one.trace_id, one.run_id) for one in transcripts]
    new = [each for each in reads if not (watching and 0 <= now - _noted.get(each, 0) < WATCH_SECONDS)]
    entries = [
        ContentRead(id=secrets.token_hex(8), trace_id=trace, run_id=run, author=author, time=now)
        for _, trace, run in new
    ]
    await asyncio.gather(*map(request.app[HOST].send, entries))
    if len(_noted) > MOST_NOTED:
        _noted.clear()
    _noted.update(dict.fromkeys(new, now))
    return transcripts
