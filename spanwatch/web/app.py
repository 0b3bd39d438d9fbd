"""Puts the HTTP application together."""

from weakref import WeakValueDictionary

from aiohttp import web
from prometheus_client import generate_latest

from spanwatch.streams.host import Unavailable
from spanwatch.web import api, prefix
from spanwatch.web.agents import otlp, signals, stream
from spanwatch.web.agents.receiver import Receiver
from spanwatch.web.api import alerts, openapi, transcripts
from spanwatch.web.api import orders as commands
from spanwatch.web.api import verdicts as accepting
from spanwatch.web.console import pages, sign_in
from spanwatch.web.forward import client, forward
from spanwatch.web.gate import guard
from spanwatch.web.keys import HOST
from spanwatch.web.open_files import close_if_crowded
from spanwatch.web.reading import say_if_out_of_date
from spanwatch.web.refusals import errors

BODY_BYTES = 2**20  # of any request but spans

routes = web.RouteTableDef()


@routes.get("/healthz")
async def healthz(request: web.Request) -> web.Response:
    """200 unless the process is wedged."""
    if part := request.app[HOST].watchdog.stuck:
        raise Unavailable(f"{part} is making no progress")
    return web.Response(text="ok\n")


@routes.get("/readyz")
async def readyz(request: web.Request) -> web.Response:
    """200 while spans can be taken and saved."""
    if problem := request.app[HOST].problem():
        raise Unavailable(problem)
    return web.Response(text="ready\n")


@routes.get("/metrics")
async def metrics(_request: web.Request) -> web.Response:
    """Prometheus metrics."""
    return web.Response(body=generate_latest(), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


async def _no_sniffing(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers["X-Content-Type-Options"] = "nosniff"


def create_app(receiver: Receiver) -> web.Application:
    app = web.Application(middlewares=[errors, guard, forward], client_max_size=BODY_BYTES)
    app[HOST], app[otlp.RECEIVER] = receiver.host, receiver
    app[transcripts.NOTED_READS], app[api.JUDGING] = {}, WeakValueDictionary()
    app.cleanup_ctx.extend([client, stream.heartbeats])
    app.on_response_prepare.extend([_no_sniffing, close_if_crowded, say_if_out_of_date])
    tables = (
        otlp.routes,
        signals.routes,
        stream.routes,
        routes,
        commands.routes,
        alerts.routes,
        accepting.routes,
        api.routes,
        transcripts.routes,
        openapi.routes,
        pages.routes,
        sign_in.routes,
    )
    prefix.add_routes(app, [route for table in tables for route in table if isinstance(route, web.RouteDef)])
    return app
