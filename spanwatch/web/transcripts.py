"""Takes recordings from agents, and gives them to those who may read content."""

import asyncio
import secrets
import time
from collections.abc import Sequence

from aiohttp import web
from pydantic import Field

from spanwatch.errors import UserError
from spanwatch.history.database import Database
from spanwatch.history.recordings import recorded_runs, transcript_of
from spanwatch.records import ContentRead
from spanwatch.section import Section
from spanwatch.spans.recording.parts import decode_part
from spanwatch.spans.recording.transcript import Transcript
from spanwatch.web.bodies import as_json
from spanwatch.web.guard import content_reader
from spanwatch.web.keys import HOST
from spanwatch.web.reading import parameters, read
from spanwatch.web.signals import trace_id

routes = web.RouteTableDef()


class TranscriptQuery(Section):
    run: str | None = Field(default=None, description="Which run of the trace. Default: the latest that is recorded.")


@routes.post("/v1/recordings")
async def post_recording(request: web.Request) -> web.Response:
    """A masked part of a flagged run's content."""
    try:
        part = decode_part(await request.read())
    except ValueError as error:
        raise UserError(str(error)) from None
    part.time = time.time()
    await request.app[HOST].record(part)
    return web.Response(status=204)


@routes.get("/api/runs/{trace_id}/transcript", allow_head=False)
async def get_transcript(request: web.Request) -> web.Response:
    """A recorded run as a conversation. It needs the operator's or the content token, and goes in the audit log."""
    query = parameters(request, TranscriptQuery)
    transcript = await read_transcript(request, trace_id(request.match_info["trace_id"]), query.run)
    if transcript is None:
        raise web.HTTPNotFound(
            text="no recording: the run was not flagged or recorded, or it has expired or was erased"
        )
    return as_json(transcript)


async def read_transcript(request: web.Request, trace_id: str, run_id: str | None = None) -> Transcript | None:
    return next(iter(await read_transcripts(request, [(trace_id, run_id)])), None)


async def read_transcripts(request: web.Request, runs: Sequence[tuple[str, str | None]]) -> list[Transcript]:
    """The one way to content. It checks the token, and gives nothing that it could not note in the audit log.

    Each run is the id of a trace and that of its run, where None stands for the latest that is recorded.
    """
    author = content_reader(request)

    def view(db: Database) -> list[Transcript]:
        named = [(trace, _latest(db, trace) if run is None else run) for trace, run in runs]
        return [transcript for run in named if (transcript := transcript_of(db, *run))]

    transcripts = await read(request, view)
    entries = [
        ContentRead(id=secrets.token_hex(8), trace_id=one.trace_id, run_id=one.run_id, author=author, time=time.time())
        for one in transcripts
    ]
    await asyncio.gather(*map(request.app[HOST].send, entries))
    return transcripts


def _latest(db: Database, trace_id: str) -> str:
    return next(reversed(recorded_runs(db, trace_id)), "")
