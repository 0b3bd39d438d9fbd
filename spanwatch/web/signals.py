"""Signals by long poll and as server-sent events, the refusal list, flags, and agents' receipts."""

import asyncio
import re
from contextlib import suppress

import msgspec
from aiohttp import web

from spanwatch import clock
from spanwatch.control.signals import Listener, read_receipt
from spanwatch.errors import UserError
from spanwatch.records import Signal
from spanwatch.spans.recording import flag as flag_wire
from spanwatch.spans.recording.flag import Flag
from spanwatch.spans.refusals import EVENT, HEADER, VERSION
from spanwatch.streams.host import Host, Overloaded, Unavailable
from spanwatch.streams.refusals import Refusals
from spanwatch.web.bodies import as_json
from spanwatch.web.keys import HOST

LONGEST_WAIT = 300.0
KEEP_ALIVE_SECONDS = 10.0
NO_CACHE = {"Cache-Control": "no-store"}

routes = web.RouteTableDef()


def trace_id(text: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{32}", text):
        raise UserError("a trace id is 32 hexadecimal digits")
    return text.lower()


@routes.get("/v1/signals/{trace_id}", allow_head=False)
async def poll_signal(request: web.Request) -> web.Response:
    """The strongest signal for a trace. With `wait`, it waits that many seconds for one; then 204."""
    host, trace = _admit(request), trace_id(request.match_info["trace_id"])
    wait = _wait(request)
    # A client that has its steer asks again with `action=kill`, so that it is not answered at once.
    kills_only = request.query.get("action") == "kill"
    with host.signals.listen((), [trace]) as listener, suppress(TimeoutError):
        async with asyncio.timeout(wait):
            while True:
                signal = host.signals.strongest(trace, request.query.get("run"))
                if signal and (signal.action == "kill" or not kills_only):
                    return as_json(signal)
                if await listener.get() is None:
                    break
    return web.Response(status=204, headers=NO_CACHE)


@routes.get("/v1/signals", allow_head=False)
async def stream_signals(request: web.Request) -> web.StreamResponse:
    """Server-sent events: the signals in force for any given `service` or `trace`, and then each new one.

    With `refusals=1`, events named `refusals` also carry the refusal list, and then its changes.
    With `flags=1`, events named `flag` say which runs have drawn a finding, so that a recorder sends their content.
    """
    host = _admit(request)
    services = set(request.query.getall("service", ()))
    traces = {trace_id(text) for name in ("trace", "trace_id") for text in request.query.getall(name, ())}
    response = web.StreamResponse(headers=NO_CACHE | {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
    if wants_refusals := request.query.get("refusals") == VERSION:
        response.headers[HEADER] = VERSION
    if wants_flags := request.query.get("flags") == flag_wire.VERSION:
        response.headers.update(_settle(host))
    with host.signals.listen(services, traces) as listener, suppress(ConnectionError):
        in_force = host.signals.matching(services, traces)
        await response.prepare(request)
        await response.write(b"".join(map(_event, in_force)) + b": ready\n\n")
        writers = [asyncio.create_task(_write_signals(response, listener))]
        if wants_refusals:
            writers.append(asyncio.create_task(_write_refusals(response, host.refusals)))
        if wants_flags:
            writers.append(asyncio.create_task(_write_flags(response, host, services, traces)))
        try:
            for writer in (await asyncio.wait(writers, return_when=asyncio.FIRST_COMPLETED))[0]:
                with suppress(ConnectionError):
                    writer.result()
        finally:
            for writer in writers:
                writer.cancel()
    return response


async def _write_signals(response: web.StreamResponse, listener: Listener) -> None:
    while True:
        try:
            signal = await asyncio.wait_for(listener.get(), KEEP_ALIVE_SECONDS)
        except TimeoutError:
            await response.write(b": alive\n\n")
            continue
        if signal is None:
            return
        await response.write(_event(signal))


async def _write_refusals(response: web.StreamResponse, refusals: Refusals) -> None:
    with refusals.follow() as follower:
        async for ids in follower.batches():
            await response.write(b"event: %s\ndata: %s\n\n" % (EVENT, refusals.encode(ids)))


async def _write_flags(response: web.StreamResponse, host: Host, services: set[str], traces: set[str]) -> None:
    with host.flags.listen(services, traces) as queue:
        await response.write(b"".join(map(_flag_event, host.flags.matching(services, traces))))
        while flag := await queue.get():
            await response.write(_flag_event(flag))


@routes.get("/v1/flags/{trace_id}", allow_head=False)
async def poll_flag(request: web.Request) -> web.Response:
    """The flag of a run that has drawn a finding. With `wait`, it waits that many seconds for one; then 204."""
    host, trace, wait = _admit(request), trace_id(request.match_info["trace_id"]), _wait(request)
    # It counts as a listener for signals, which bounds the number of those who wait.
    with host.signals.listen((), [trace]), host.flags.listen((), [trace]) as queue, suppress(TimeoutError):
        async with asyncio.timeout(wait):
            while True:
                for flag in host.flags.matching((), [trace]):
                    if flag.run_id in (None, request.query.get("run", "")):
                        return as_json(flag)
                await queue.get()
    return web.Response(status=204, headers=NO_CACHE | _settle(host))


@routes.get("/v1/refusals", allow_head=False)
async def get_refusals(request: web.Request) -> web.Response:
    """The part of the refusal list that concerns a run with the given `digest`s."""
    refusals = _started(request).refusals
    body = refusals.encode(refusals.concerning(request.query.getall("digest", ())))
    return web.Response(body=body, content_type="application/json", headers=NO_CACHE)


@routes.post("/v1/receipts")
async def post_receipt(request: web.Request) -> web.Response:
    """An agent says that it has stopped."""
    await request.app[HOST].send(read_receipt(await request.read(), clock.now()))
    return web.Response(status=204)


def _wait(request: web.Request) -> float:
    wait = request.query.get("wait") or "0"
    if not re.fullmatch(r"\d*\.?\d+", wait):
        raise UserError("wait is a number of seconds")
    return min(float(wait), LONGEST_WAIT)


def _settle(host: Host) -> dict[str, str]:
    return {flag_wire.SETTLE_HEADER: str(host.settings.runs.grace_seconds + host.timer_lag)}


def _started(request: web.Request) -> Host:
    host = request.app[HOST]
    if not host.started:
        raise Unavailable("the server is starting or stopping")
    return host


def _admit(request: web.Request) -> Host:
    host = _started(request)
    if host.signals.listening >= host.settings.limits.listeners:
        host.context.limits_hit["listeners"] += 1
        raise Overloaded("more clients are waiting for signals than limits.listeners allows")
    return host


def _event(signal: Signal) -> bytes:
    return b"data: %s\n\n" % msgspec.json.encode(signal)


def _flag_event(flag: Flag) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (flag_wire.EVENT, msgspec.json.encode(flag))
