"""Serving under a path prefix, behind a proxy that strips it or one that leaves it on."""

import re
from collections.abc import Sequence

from aiohttp import web
from yarl import URL

from spanwatch.web.keys import HOST

_MOUNT = web.AppKey("mount", str)
# A plain path and no more: a header must not be able to point our links at another site.
_PLAIN_PATH = re.compile(r"(/[\w~%-][\w.~%-]*)+", re.ASCII)


def add_routes(app: web.Application, routes: Sequence[web.RouteDef]) -> None:
    """Serves each route at its own path, and again under the path of `server.public_url`."""
    app.add_routes(routes)
    mount = _public_url(app).path.rstrip("/")
    # Under a prefix such as /api a path could mean two things, so there the proxy has to strip it.
    if any(_is_under(route.path, mount) for route in routes):
        app[_MOUNT] = ""
        return
    app[_MOUNT] = mount
    for route in routes:
        app.add_routes([web.route(route.method, mount + route.path, route.handler, **route.kwargs)])
        if route.path == "/":
            app.router.add_get(mount, route.handler)


def own_path(request: web.Request) -> str:
    """The path that was asked for, without the prefix that a proxy left on."""
    mount, path = request.app[_MOUNT], request.path
    return (path.removeprefix(mount) or "/") if mount and _is_under(path, mount) else path


def prefix_of(request: web.Request) -> str:
    """What stands before our paths in the address that the browser sees."""
    stripped = request.headers.get("X-Forwarded-Prefix", "").rstrip("/")
    return stripped if _PLAIN_PATH.fullmatch(stripped) else _public_url(request.app).raw_path.rstrip("/")


def _is_under(path: str, mount: str) -> bool:
    return f"{path}/".startswith(f"{mount}/")


def _public_url(app: web.Application) -> URL:
    return URL(app[HOST].settings.server.public_url or "")
