"""Who a request comes from, and whether they may do what it asks."""

from base64 import b64decode
from typing import TypeVar

import msgspec
from aiohttp import web
from pydantic import BaseModel

from spanwatch.common import authors
from spanwatch.content.values import label
from spanwatch.settings.tokens import Holder, TokenRole, Tokens
from spanwatch.web.keys import HOST
from spanwatch.web.sessions import COOKIE, session_holder

M = TypeVar("M", bound=BaseModel)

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
    holder = holder_of(request)
    return holder.may(needed) if holder else not tokens_of(request).holders


async def authored(request: web.Request, model: type[M]) -> M:
    """Reads a body that has an `author`. A named token's name takes the place of whatever the body says."""
    fields = msgspec.json.decode(await request.read() or b"{}", type=dict[str, object])
    if (holder := holder_of(request)) and holder.name:
        fields["author"] = authors.verified(holder.name)
    elif isinstance(claimed := fields.get("author"), str):
        fields["author"] = authors.unverified(claimed)
    return model.model_validate(fields)


def content_reader(request: web.Request) -> str:
    """Who is asking for content, in words for the audit log. Raises TokenNeeded if they may not have it."""
    tokens = tokens_of(request)
    if not tokens.holders:
        return "anyone (no tokens are set)"
    holder = require(holder_of(request), "content")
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
