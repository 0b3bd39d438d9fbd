"""Signals by long poll and as server-sent events, the refusal list, flags, and agents' receipts."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial

import msgspec
from aiohttp import web

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.control.flags import Flags
from spanwatch.control.listeners import Audience, Bulletin, Subscriber, as_bulletin, interests
from spanwatch.control.signals import Acknowledgement, Offer, Signals, read_receipt
from spanwatch.protocol import flag as flag_wire
from spanwatch.protocol.refusals import EVENT, HEADER, VERSION, Entry
from spanwatch.streams.host import Host, Overloaded, Unavailable
from spanwatch.streams.refusals import Refusals
from spanwatch.streams.tasks import race
from spanwatch.web.gate import crowded
from spanwatch.web.routes import HOST, NO_CACHE, Route

LONGEST_WAIT = 300.0
KEEP_ALIVE_SECONDS = 10.0
PAUSE_SECONDS = 0.02  # after a write to an event stream, so that a burst of signals goes in a few writes

_SIGNAL_EVENT = b"data: %s\n\n"
_FLAG_EVENT = b"event: " + flag_wire.EVENT + b"\n" + _SIGNAL_EVENT

_TEXTS = {"type": "array", "items": {"type": "string"}, "description": "Repeatable."}
_FILTERS = {"service": _TEXTS, "trace": _TEXTS}
_POLLING = {
    "wait": {"type": "number", "description": f"The seconds to wait for one, at most {LONGEST_WAIT:g}."},
    "run": {"type": "string", "description": "Which run of the trace."},
}
_KILLS_ONLY = {"action": {"enum": ["kill"], "description": "For a client that has its steer: wait for a kill."}}
EXTRAS = {
    "refusals": {"enum": [VERSION], "description": "Also send the refusal list, and then its changes."},
    "flags": {"enum": [flag_wire.VERSION], "description": "Also say which runs have drawn a finding, for a recorder."},
}

agent_route = partial(Route, allow_head=False)
log = logging.getLogger(__name__)


def checked_trace_id(text: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{32}", text):
        raise UserError("a trace id is 32 hexadecimal digits")
    return text.lower()


@agent_route("GET /v1/signals/{trace_id}", parameters=_POLLING | _KILLS_ONLY, answer=Offer, others={204: "No signal."})
async def poll_signal(request: web.Request) -> web.Response:
    """The strongest signal for a trace. With `wait`, it waits that many seconds for one; then 204."""
    host, kills_only = admit_listener(request), request.query.get("action") == "kill"

    def find(trace: str) -> object:
        signal = host.signals.strongest(trace, request.query.get("run"))
        return signal if signal and (signal.action == "kill" or not kills_only) else None

    return await _long_poll(request, host.signals.audience, find, {})


@agent_route("GET /v1/flags/{trace_id}", parameters=_POLLING, answer=flag_wire.Flag, others={204: "No flag."})
async def poll_flag(request: web.Request) -> web.Response:
    """The flag of a run that has drawn a finding. With `wait`, it waits that many seconds for one; then 204."""
    host, runs = admit_listener(request), (None, request.query.get("run", ""))

    def find(trace: str) -> object:
        return next((flag for flag in host.flags.matching((), [trace]) if flag.run_id in runs), None)

    return await _long_poll(request, host.flags.audience, find, settle_header(host))


async def _long_poll(
    request: web.Request, audience: Audience, find: Callable[[str], object], headers_if_none: dict[str, str]
) -> web.Response:
    signals, trace = request.app[HOST].signals, checked_trace_id(request.match_info["trace_id"])
    if not re.fullmatch(r"(\d*+\.)?\d++", wait := request.query.get("wait") or "0"):
        raise UserError("wait is a number of seconds")
    with signals.listener() as listener, audience.including(listener, {("trace", trace)}), suppress(TimeoutError):
        async with asyncio.timeout(min(float(wait), LONGEST_WAIT)):
            while not listener.closed:
                if found := find(trace):
                    return web.json_response(body=msgspec.json.encode(found), headers=NO_CACHE)
                await listener.wait()
    return web.Response(status=204, headers=NO_CACHE | headers_if_none)


@agent_route("GET /v1/signals", parameters=_FILTERS | EXTRAS, answer=str, media="text/event-stream")
async def stream_signals(request: web.Request) -> web.StreamResponse:
    """Server-sent events: the signals in force for any given `service` or `trace`, and then each new one."""
    host = admit_listener(request)
    services = set(request.query.getall("service", ()))
    traces = {checked_trace_id(text) for name in ("trace", "trace_id") for text in request.query.getall(name, ())}
    response = web.StreamResponse(headers=NO_CACHE | {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
    if wants_refusals := request.query.get("refusals") == VERSION:
        response.headers[HEADER] = VERSION
    if wants_flags := request.query.get("flags") == flag_wire.VERSION:
        response.headers.update(settle_header(host))
    with host.signals.listener() as listener, ExitStack() as audiences, suppress(ConnectionError):
        in_force: list[Bulletin] = []
        for board in boards(host, wants_flags):
            in_force += map(as_bulletin, board.matching(services, traces))
            audiences.enter_context(board.audience.including(listener, interests(services, traces)))
        await response.prepare(request)
        await response.write(_events(in_force) + b": ready\n\n")

        async def write_refusals(changes: bytes) -> None:
            await response.write(b"event: %s\ndata: %s\n\n" % (EVENT, changes))

        writers = [_write_news(response, listener)]
        if wants_refusals:
            writers.append(follow_refusals(host.refusals, write_refusals))
        await race(*writers)
    return response


async def _write_news(response: web.StreamResponse, listener: Subscriber) -> None:
    while not listener.closed:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                news = await listener.wait()
        except TimeoutError:
            await response.write(b": alive\n\n")
        else:
            await response.write(_events(news))
            await asyncio.sleep(PAUSE_SECONDS)


async def follow_refusals(refusals: Refusals, write: Callable[[bytes], Awaitable[None]]) -> None:
    with refusals.follow() as follower:
        async for ids in follower.batches():
            await write(refusals.encode(ids))


@agent_route("GET /v1/refusals", parameters={"digest": _TEXTS}, answer=dict[str, Entry])
async def get_refusals(request: web.Request) -> web.Response:
    """The part of the refusal list that concerns a run with the given `digest`s."""
    refusals = _started(request).refusals
    body = refusals.encode(refusals.concerning(request.query.getall("digest", ())))
    return web.Response(body=body, content_type="application/json", headers=NO_CACHE)


@agent_route("POST /v1/receipts", status=204, body=Acknowledgement)
async def post_receipt(request: web.Request) -> web.Response:
    """An agent says that it has stopped."""
    await request.app[HOST].send(read_receipt(await request.read(), clock.now()))
    return web.Response(status=204)


def settle_header(host: Host) -> dict[str, str]:
    return {flag_wire.SETTLE_HEADER: str(host.settings.runs.grace_seconds + host.timer_lag)}


def boards(host: Host, with_flags: bool) -> list[Signals | Flags]:
    return [host.signals, host.flags] if with_flags else [host.signals]


def _started(request: web.Request) -> Host:
    host = request.app[HOST]
    if not host.started:
        raise Unavailable("the server is starting or stopping")
    return host


def admit_listener(request: web.Request) -> Host:
    host = _started(request)
    if host.signals.listening >= (most := host.settings.limits.listeners):
        cause = f"{most:,} clients are waiting for signals, which is all that limits.listeners allows"
    elif crowded(request.transport):
        cause = "the server is near its limit on open files: raise the hard limit (ulimit -Hn), or add servers"
    else:
        return host
    if not host.context.limits_hit["listeners"]:
        log.warning("refusing agents that want signals, so their runs cannot be stopped: %s", cause)
    host.context.limits_hit["listeners"] += 1
    raise Overloaded(cause)


def _events(news: Iterable[Bulletin]) -> bytes:
    return b"".join([(_FLAG_EVENT if is_flag else _SIGNAL_EVENT) % json for is_flag, json in news])
