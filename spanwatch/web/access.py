"""Who a request comes from, and whether they may do what it asks.

A session is a cookie with a time limit, signed with the token that was used to sign in. Nothing is stored, so every
worker knows a session, it outlasts a restart, and it ends when its token is removed.
"""

import hmac
from base64 import b64decode

from aiohttp import web

from spanwatch.common import authors, clock
from spanwatch.content.values import label
from spanwatch.settings.tokens import Holder, TokenRole, Tokens
from spanwatch.web.routes import HOLDER, HOST

COOKIE = "spanwatch-session"
SESSION_SECONDS = 7 * 86400
# A Basic challenge would bring up the browser's own prompt.
CHALLENGE = {"WWW-Authenticate": 'Bearer realm="spanwatch"'}


class TokenNeeded(web.HTTPClientError):
    """401 with no known token, and 403 with the wrong one. A browser is led to the sign-in page instead."""

    def __init__(self, needed: TokenRole, holder: Holder | None) -> None:
        self.needed = needed
        if holder:
            self.status_code = 403
            super().__init__(text=f"this needs the {needed} token, not the {holder.role} token")
        else:
            self.status_code = 401
            advice = "as `Authorization: Bearer TOKEN`; commands take SPANWATCH_TOKEN"
            super().__init__(text=f"this needs the {needed} token, {advice}", headers=CHALLENGE)


def tokens_of(request: web.Request) -> Tokens:
    return request.app[HOST].settings.server.tokens


def bearer(authorization: str, tokens: Tokens) -> Holder | None:
    return tokens.holder_of(_credentials(authorization)[1])


def admits_agent(authorization: str, tokens: Tokens) -> bool:
    holder = bearer(authorization, tokens)
    return holder.may("agent") if holder else not tokens.holders


def holder_of(request: web.Request) -> Holder | None:
    """The session counts first: a proxy may add a header of its own to every request."""
    tokens = tokens_of(request)
    signed_in = session_holder(request.cookies.get(COOKIE, ""), tokens)
    return signed_in or bearer(request.headers.get("Authorization", ""), tokens)


def require(holder: Holder | None, needed: TokenRole) -> Holder:
    if holder is None or not holder.may(needed):
        raise TokenNeeded(needed, holder)
    return holder


def may(request: web.Request, needed: TokenRole) -> bool:
    holder = request[HOLDER]
    return holder.may(needed) if holder else not tokens_of(request).holders


def content_reader(request: web.Request) -> str:
    """Who is asking for content, in words for the audit log. Raises TokenNeeded if they may not have it."""
    if not (tokens := tokens_of(request)).holders:
        return "anyone (no tokens are set)"
    holder = require(request[HOLDER], "content")
    if holder.name:
        return authors.verified(holder.name)
    name, token = label(_credentials(request.headers.get("Authorization", ""))[0]), f"the {holder.role} token"
    return f"{authors.unverified(name)}, with {token}" if name and not tokens.holder_of(name) else token


def _credentials(authorization: str) -> tuple[str, str]:
    """A name and a token. The token comes as `Bearer TOKEN`, or as the password of Basic, which has a name too."""
    scheme, _, given = authorization.strip().partition(" ")
    if scheme.lower() != "basic":
        return "", given.strip()
    try:
        name, _, token = b64decode(given).decode(errors="replace").partition(":")
    except ValueError:
        return "", ""
    return name, token


def new_session(holder: Holder) -> str:
    return _signed(holder, str(int(clock.now() + SESSION_SECONDS)))


def session_holder(cookie: str, tokens: Tokens) -> Holder | None:
    if not (cookie and cookie.isascii()):
        return None
    until = cookie.partition(".")[0]
    for holder in tokens.holders:
        if hmac.compare_digest(cookie, _signed(holder, until)):
            return holder if clock.now() < int(until) else None
    return None


def _signed(holder: Holder, until: str) -> str:
    signature = hmac.digest(holder.token.get_secret_value().encode(), f"{COOKIE} {until}".encode(), "sha256")
    return f"{until}.{signature.hex()}"
