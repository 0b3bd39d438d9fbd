"""What every HTTP request passes through: it is admitted, handed to the process that can answer it, and answered."""

import asyncio
import re
import sys
from functools import cache, lru_cache

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from spanwatch.common.errors import UserError
from spanwatch.settings.sections import ServerSettings, is_loopback
from spanwatch.streams.archive import Unreadable
from spanwatch.streams.host import Unavailable
from spanwatch.web.access import TokenNeeded, bearer, holder_of, require
from spanwatch.web.console.rendering import ROOT
from spanwatch.web.console.sign_in import plain_page, to_sign_in
from spanwatch.web.forward import forward
from spanwatch.web.routes import FOR_PROGRAMS, HOLDER, HOST, OUT_OF_DATE

if sys.platform != "win32":
    import resource

MOUNT = web.AppKey("mount", str)  # the path prefix that a proxy may leave on
PROBES = ("/healthz", "/readyz")
BEFORE_SIGN_IN = ("/sign-in", "/sign-out", "/static/")
READING_POSTS = ("/api/silences/preview",)  # they change nothing
# On Kafka, only the control process can answer at other paths.
OWN_PATHS = ("/v1/", *PROBES, "/metrics", "/api/commands", "/api/dead-letters", *BEFORE_SIGN_IN)
RESERVED_FILES = 256  # for probes and operators; or a quarter of the limit on open files, if that is less

# A plain path and no more: a header must not be able to point our links at another site.
_PLAIN_PATH = re.compile(r"(/[\w~%-][\w.~%-]*)+", re.ASCII)


@web.middleware
async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
    """What goes wrong becomes a line of text for a program, and a page for a person."""
    mount, path = request.app[MOUNT], request.path
    if mount and is_under(path, mount):
        path = path.removeprefix(mount) or "/"
    try:
        if path not in PROBES:
            _admit(request, path)
        control = None if path.startswith(OWN_PATHS) else request.app[HOST].control_url()
        return await (forward(request, control) if control else handler(request))
    except web.HTTPError as error:
        if not _wants_page(request, path):
            raise
        if isinstance(error, TokenNeeded):
            return to_sign_in(request.rel_url.with_path(path, keep_query=True), error.needed)
        status, problem = error.status, error.text or ""
    except (UserError, msgspec.DecodeError) as error:
        status, problem = 400, str(error)
    except (UnicodeError, RecursionError, web.RequestPayloadError):
        status, problem = 400, "the body cannot be read as JSON"
    except (Unavailable, Unreadable) as error:
        status, problem = 503, str(error)
    if _wants_page(request, path):
        return plain_page("error.html", status, problem=problem)
    return web.Response(status=status, text=problem)


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["X-Content-Type-Options"] = "nosniff"
    if response.status == 503:
        response.headers["Retry-After"] = "1"
    if OUT_OF_DATE in request:
        response.headers["Spanwatch-History"] = "catching up"
    if crowded(request.transport):  # spans are still taken on a reserved file, but the connection is not kept
        response.force_close()
        response.headers["Connection"] = "close"


def is_under(path: str, mount: str) -> bool:
    return f"{path}/".startswith(f"{mount}/")


def _wants_page(request: web.Request, path: str) -> bool:
    """Whether a person will read the answer. Some HTTP clients ask for HTML by default, so the path counts too."""
    return "text/html" in request.headers.get("Accept", "") and not path.startswith(FOR_PROGRAMS)


def _admit(request: web.Request, path: str) -> None:
    """Checks what the path needs: a token, and that no other web page sent the request."""
    settings, for_agents = request.app[HOST].settings.server, path.startswith("/v1/")
    if not for_agents:
        ROOT.set(_prefix(request, settings))
        request[HOLDER] = holder_of(request)
    reads = not for_agents and request.method in ("GET", "HEAD")
    if not reads:
        _check_origin(request, settings)
    if not settings.tokens.holders:
        if not _is_ours(request.host, settings.public_url, settings.advertise, *settings.allowed_hosts):
            raise web.HTTPForbidden(text="unknown Host header: add the name to server.allowed_hosts")
    elif for_agents:
        require(bearer(request.headers.get("Authorization", ""), settings.tokens), "agent")
    elif not path.startswith(BEFORE_SIGN_IN):
        require(request[HOLDER], "reader" if reads or path in READING_POSTS else "operator")


def _prefix(request: web.Request, settings: ServerSettings) -> str:
    """What stands before our paths in the address that the browser sees."""
    stripped = request.headers.get("X-Forwarded-Prefix", "").rstrip("/")
    return stripped if _PLAIN_PATH.fullmatch(stripped) else URL(settings.public_url or "").raw_path.rstrip("/")


@lru_cache(maxsize=64)  # every request for spans asks
def _is_ours(host: str, public_url: str | None, advertise: str | None, *allowed: str) -> bool:
    """With no tokens, a page could reach us by pointing its own domain at 127.0.0.1."""
    name = _url(f"http://{host}").host or ""
    known = {*map(str.lower, allowed), *(_url(url).host for url in (public_url, advertise) if url)}
    return is_loopback(name) or name in known


def _check_origin(request: web.Request, settings: ServerSettings) -> None:
    """A browser adds the session cookie by itself, so this is what stops another page from giving orders."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site in ("same-origin", "none") or (site is None and origin is None):
        return
    ours = {_url(url).raw_authority for url in (settings.public_url, settings.advertise) if url}
    ours |= {request.headers.get("X-Forwarded-Host", request.host).lower(), request.host.lower()}
    if site or not (theirs := _url(origin or "").raw_authority) or theirs not in ours:
        raise web.HTTPForbidden(
            text="requests from other web pages are refused; behind a proxy, set server.public_url to its address"
        )


def _url(text: str) -> URL:
    try:
        return URL(text)
    except ValueError:
        return URL()


def crowded(transport: asyncio.BaseTransport | None) -> bool:
    """Whether this connection has one of the reserved open files, so that it may not be kept open.

    A new file gets the lowest free number, so a high one means that all below it were in use.
    """
    socket = transport.get_extra_info("socket") if transport else None
    return socket is not None and socket.fileno() >= _first_reserved()


@cache
def _first_reserved() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit - min(RESERVED_FILES, limit // 4)
