"""Signing in to the console, and out of it."""

import re
from urllib.parse import parse_qsl, urlencode

from aiohttp import web

from spanwatch.settings.tokens import Holder, TokenRole
from spanwatch.web.access import CHALLENGE, holder_of, tokens_of
from spanwatch.web.console.responses import plain_page
from spanwatch.web.keys import HOST
from spanwatch.web.prefix import own_path, prefix_of
from spanwatch.web.sessions import COOKIE, SESSION_SECONDS, new_session

# Browsers take a second slash, or a backslash, for the start of another site's address.
_OWN_ADDRESS = re.compile(r"/(?![/\\])[!-~]*")
WANTED: dict[TokenRole, str] = {
    "reader": "a reader's or an operator's token",
    "content": "a content token or an operator's token",
    "operator": "an operator's token",
}

routes = web.RouteTableDef()


def to_sign_in(request: web.Request, needed: TokenRole) -> web.Response:
    """Leads to the sign-in page, which leads back to this request's address."""
    back = request.rel_url.with_path(own_path(request), keep_query=True).raw_path_qs
    query = {"next": back} if needed == "reader" else {"next": back, "need": needed}
    return _redirect(request, f"/sign-in?{urlencode(query)}")


@routes.get("/sign-in")
async def get_sign_in(request: web.Request) -> web.Response:
    return _form(request) if tokens_of(request).holders else _redirect(request, _next(request))


@routes.post("/sign-in")
async def post_sign_in(request: web.Request) -> web.Response:
    """A token that will not do leaves the present session as it is."""
    fields = dict(parse_qsl((await request.read()).decode(errors="replace")))
    holder = tokens_of(request).holder_of(fields.get("token", "").strip())
    if holder is None or not holder.may(_needed(request)):
        response = _form(request, _refusal(holder, _needed(request)))
        response.headers.update(CHALLENGE)
        return response
    response = _redirect(request, _next(request))
    # Lax, so that a link in an alert opens signed in.
    response.set_cookie(
        COOKIE,
        new_session(holder),
        max_age=SESSION_SECONDS,
        path=_cookie_path(request),
        httponly=True,
        samesite="Lax",
        secure=_is_https(request),
    )
    return response


@routes.post("/sign-out")
async def post_sign_out(request: web.Request) -> web.Response:
    response = _redirect(request, "/sign-in")
    response.del_cookie(COOKIE, path=_cookie_path(request))
    return response


def _form(request: web.Request, problem: str = "") -> web.Response:
    context = {"wanted": WANTED[_needed(request)], "holder": holder_of(request), "problem": problem}
    return plain_page(request, "sign_in.html", 401 if problem else 200, **context)


def _refusal(holder: Holder | None, needed: TokenRole) -> str:
    if holder is None:
        return "That token is not known. Check it, and try again."
    return f"That token has the {holder.role} role, and this needs {WANTED[needed]}."


def _needed(request: web.Request) -> TokenRole:
    return next((role for role in WANTED if role == request.query.get("need")), "reader")


def _next(request: web.Request) -> str:
    wanted = request.query.get("next", "")
    return wanted if _OWN_ADDRESS.fullmatch(wanted) else "/"


def _redirect(request: web.Request, address: str) -> web.Response:
    return web.Response(status=303, headers={"Location": prefix_of(request) + address, "Cache-Control": "no-store"})


def _cookie_path(request: web.Request) -> str:
    return prefix_of(request) or "/"


def _is_https(request: web.Request) -> bool:
    """Behind a proxy that ends TLS, the browser's Origin says how it really came."""
    seen_at = request.headers.get("Origin") or request.app[HOST].settings.server.public_url or ""
    return request.secure or request.headers.get("X-Forwarded-Proto") == "https" or seen_at.startswith("https:")
