"""Who may ask for what: tokens, and the checks that keep web pages out."""

from base64 import b64decode
from hmac import compare_digest

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from spanwatch.settings import ServerSettings, is_loopback
from spanwatch.spans.values import label
from spanwatch.web.keys import HOST
from spanwatch.web.prefix import own_path

PROBES = ("/healthz", "/readyz")


def role_of(authorization: str, tokens: dict[str, str]) -> str | None:
    """A token comes as `Bearer TOKEN`, or from a browser as the password of Basic."""
    scheme, _, given = authorization.strip().partition(" ")
    try:
        secret = b64decode(given).partition(b":")[2] if scheme.lower() == "basic" else given.strip().encode()
    except ValueError:
        return None
    return next((role for role, token in tokens.items() if compare_digest(secret, token.encode())), None)


def allows(role: str | None, needed: str) -> bool:
    return role in (needed, "operator") or (role, needed) == ("content", "reader")


def may_read_content(request: web.Request) -> bool:
    tokens = request.app[HOST].settings.server.tokens.by_role()
    return not tokens or allows(role_of(request.headers.get("Authorization", ""), tokens), "content")


def content_reader(request: web.Request) -> str:
    """Who is asking for content, in words for the audit log. Raises 401 or 403 if they may not have it."""
    tokens = request.app[HOST].settings.server.tokens.by_role()
    if not tokens:
        return "anyone (no tokens are set)"
    _check_token(request, tokens, "content")
    header = request.headers["Authorization"].strip()
    token = f"the {role_of(header, tokens)} token"
    name = label(b64decode(header[6:]).partition(b":")[0].decode(errors="replace")) if _is_basic(header) else ""
    return f"{name}, with {token}" if name and name not in tokens.values() else token


def _is_basic(authorization: str) -> bool:
    return authorization.lower().startswith("basic ")


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    path = own_path(request)
    if path not in PROBES:
        settings = request.app[HOST].settings.server
        reads = request.method in ("GET", "HEAD")
        for_agents = path.startswith("/v1/")
        if for_agents or not reads:
            _check_origin(request, settings)
        if tokens := settings.tokens.by_role():
            _check_token(request, tokens, "agent" if for_agents else "reader" if reads else "operator")
        else:
            _check_host(request, settings)
    return await handler(request)


def _check_token(request: web.Request, tokens: dict[str, str], needed: str) -> None:
    header = request.headers.get("Authorization", "")
    role = role_of(header, tokens)
    # After a 403 a browser would keep a token that cannot read, and never ask for another.
    if role is None or (needed in ("reader", "content") and not allows(role, needed) and _is_basic(header)):
        raise web.HTTPUnauthorized(
            text=f"this needs the {needed} token, as `Authorization: Bearer TOKEN`; commands take SPANWATCH_TOKEN",
            headers={"WWW-Authenticate": 'Basic realm="spanwatch: any name, and a token as the password"'},
        )
    if not allows(role, needed):
        raise web.HTTPForbidden(text=f"this needs the {needed} token, not the {role} token")


def _check_host(request: web.Request, settings: ServerSettings) -> None:
    """With no tokens, a page could reach us by pointing its own domain at 127.0.0.1."""
    name = _url(f"http://{request.host}").host or ""
    known = {*map(str.lower, settings.allowed_hosts), *(_url(url).host for url in _own_urls(settings))}
    if not is_loopback(name) and name not in known:
        raise web.HTTPForbidden(text="unknown Host header: add the name to server.allowed_hosts")


def _check_origin(request: web.Request, settings: ServerSettings) -> None:
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site in ("same-origin", "none") or (site is None and origin is None):
        return
    ours = {request.host.lower(), *(_url(url).raw_authority for url in _own_urls(settings))}
    if site or _url(origin or "").raw_authority not in ours:
        raise web.HTTPForbidden(text="requests from other web pages are refused")


def _own_urls(settings: ServerSettings) -> list[str]:
    return [url for url in (settings.public_url, settings.advertise) if url]


def _url(text: str) -> URL:
    try:
        return URL(text)
    except ValueError:
        return URL()
