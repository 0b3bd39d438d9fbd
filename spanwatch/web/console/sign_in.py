"""Signing in to the console and out of it, on pages that need neither a token nor history."""

import re
from urllib.parse import parse_qsl

from aiohttp import web
from yarl import URL

from spanwatch.settings.tokens import TokenRole
from spanwatch.web.access import CHALLENGE, COOKIE, SESSION_SECONDS, new_session, tokens_of
from spanwatch.web.console.rendering import PAGE_HEADERS, ROOT, link, templates
from spanwatch.web.routes import HOLDER, HOST, NO_CACHE, Route

# Browsers take a second slash, or a backslash, for the start of another site's address.
_OWN_ADDRESS = re.compile(r"/(?![/\\])[!-~]*")
WANTED: dict[TokenRole, str] = {
    "reader": "a reader's or an operator's token",
    "content": "a content token or an operator's token",
    "operator": "an operator's token",
}


def plain_page(template: str, status: int, **context: object) -> web.Response:
    text = templates.get_template(template).render(context, status=status)
    return web.Response(text=text, status=status, content_type="text/html", headers=PAGE_HEADERS)


def to_sign_in(back: URL, needed: TokenRole) -> web.Response:
    return _redirect("/sign-in", next=back.raw_path_qs, need=None if needed == "reader" else needed)


@Route("GET /sign-in")
async def get_sign_in(request: web.Request) -> web.Response:
    return _form(request) if tokens_of(request).holders else _redirect(_next(request))


@Route("POST /sign-in")
async def post_sign_in(request: web.Request) -> web.Response:
    """A token that will not do leaves the present session as it is."""
    fields = dict(parse_qsl((await request.read()).decode(errors="replace")))
    holder = tokens_of(request).holder_of(fields.get("token", "").strip())
    if holder is None:
        return _form(request, "That token is not known. Check it, and try again.")
    if not holder.may(needed := _needed(request)):
        return _form(request, f"That token has the {holder.role} role, and this needs {WANTED[needed]}.")
    response = _redirect(_next(request))
    # Lax, so that a link in an alert opens signed in.
    response.set_cookie(
        COOKIE,
        new_session(holder),
        max_age=SESSION_SECONDS,
        path=ROOT.get() or "/",
        httponly=True,
        samesite="Lax",
        secure=_is_https(request),
    )
    return response


@Route("POST /sign-out")
async def post_sign_out(request: web.Request) -> web.Response:
    response = _redirect("/sign-in")
    response.del_cookie(COOKIE, path=ROOT.get() or "/")
    return response


def _form(request: web.Request, problem: str = "") -> web.Response:
    context = {"wanted": WANTED[_needed(request)], "holder": request[HOLDER], "problem": problem}
    response = plain_page("sign_in.html", 401 if problem else 200, **context)
    response.headers.update(CHALLENGE if problem else {})
    return response


def _needed(request: web.Request) -> TokenRole:
    return next((role for role in WANTED if role == request.query.get("need")), "reader")


def _next(request: web.Request) -> str:
    wanted = request.query.get("next", "")
    return wanted if _OWN_ADDRESS.fullmatch(wanted) else "/"


def _redirect(path: str, **query: str | None) -> web.Response:
    return web.Response(status=303, headers=NO_CACHE | {"Location": link(path, **query)})


def _is_https(request: web.Request) -> bool:
    """Behind a proxy that ends TLS, the browser's Origin says how it really came."""
    seen_at = request.headers.get("Origin") or request.app[HOST].settings.server.public_url or ""
    return request.secure or request.headers.get("X-Forwarded-Proto") == "https" or seen_at.startswith("https:")
