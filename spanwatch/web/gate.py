"""What each path needs: a token, and the checks that keep other web pages out."""

from functools import lru_cache

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from spanwatch.settings import ServerSettings, is_loopback
from spanwatch.web.access import bearer, holder_of, require
from spanwatch.web.keys import HOST
from spanwatch.web.prefix import own_path

PROBES = ("/healthz", "/readyz")
BEFORE_SIGN_IN = ("/sign-in", "/sign-out", "/static/")
READING_POSTS = ("/api/silences/preview",)  # they change nothing


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    path, settings = own_path(request), request.app[HOST].settings.server
    if path in PROBES:
        return await handler(request)
    for_agents = path.startswith("/v1/")
    reads = not for_agents and request.method in ("GET", "HEAD")
    if not reads:
        _check_origin(request, settings)
    if not settings.tokens.holders:
        _check_host(request, settings)
    elif for_agents:
        require(bearer(request.headers.get("Authorization", ""), settings.tokens), "agent")
    elif not path.startswith(BEFORE_SIGN_IN):
        require(holder_of(request), "reader" if reads or path in READING_POSTS else "operator")
    return await handler(request)


def _check_host(request: web.Request, settings: ServerSettings) -> None:
    """With no tokens, a page could reach us by pointing its own domain at 127.0.0.1."""
    if not _is_ours(request.host, settings.public_url, settings.advertise, *settings.allowed_hosts):
        raise web.HTTPForbidden(text="unknown Host header: add the name to server.allowed_hosts")


@lru_cache(maxsize=64)  # every request for spans asks
def _is_ours(host: str, public_url: str | None, advertise: str | None, *allowed: str) -> bool:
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
