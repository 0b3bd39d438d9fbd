"""Puts the HTTP application together. Importing a module declares its routes."""

from functools import cache
from typing import Any

from aiohttp import web
from prometheus_client import generate_latest
from yarl import URL

from spanwatch.streams.host import Unavailable
from spanwatch.web.agents import otlp, signals, stream  # noqa: F401
from spanwatch.web.agents.receiver import RECEIVER, Receiver
from spanwatch.web.api import alerts, openapi, orders, transcripts, verdicts, views  # noqa: F401
from spanwatch.web.console import pages  # noqa: F401
from spanwatch.web.console.rendering import ROOT
from spanwatch.web.forward import client
from spanwatch.web.gate import MOUNT, add_headers, gate, is_under
from spanwatch.web.routes import HOST, ROUTES, Route

BODY_BYTES = 2**20  # of any request but spans


def create_app(receiver: Receiver) -> web.Application:
    """Serves each route at its own path, and again under the path of `server.public_url`."""
    app = web.Application(middlewares=[gate], client_max_size=BODY_BYTES)
    mount = URL(receiver.host.settings.server.public_url or "").path.rstrip("/")
    # Under a prefix such as /api a path could mean two things, so there the proxy has to strip it.
    if any(is_under(route.path, mount) for route in ROUTES):
        mount = ""
    app[HOST], app[RECEIVER], app[MOUNT] = receiver.host, receiver, mount
    app.cleanup_ctx.extend([client, stream.heartbeats])
    app.on_response_prepare.append(add_headers)
    for route in ROUTES:
        options = {"allow_head": route.allow_head} if route.method == "GET" else {}
        for path in {route.path, mount + route.path, (mount + route.path).rstrip("/") or "/"}:
            app.add_routes([web.route(route.method, path, route.handler, **options)])
    return app


@cache
def description() -> dict[str, Any]:
    return openapi.describe(ROUTES)


@Route("GET /api/openapi.json")
async def get_description() -> dict[str, Any]:
    """This description."""
    return description() | {"servers": [{"url": ROOT.get() or "/"}]}


@Route("GET /healthz", answer=str, media="text/plain")
async def healthz(request: web.Request) -> web.Response:
    """200 unless the process is wedged."""
    if part := request.app[HOST].watchdog.stuck:
        raise Unavailable(f"{part} is making no progress")
    return web.Response(text="ok\n")


@Route("GET /readyz", answer=str, media="text/plain")
async def readyz(request: web.Request) -> web.Response:
    """200 while spans can be taken and saved."""
    if problem := request.app[HOST].problem():
        raise Unavailable(problem)
    return web.Response(text="ready\n")


@Route("GET /metrics", answer=str, media="text/plain")
async def metrics(_request: web.Request) -> web.Response:
    """Prometheus metrics."""
    return web.Response(body=generate_latest(), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
