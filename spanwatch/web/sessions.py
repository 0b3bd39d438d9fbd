"""The session cookie: a time limit, signed with the token that was used to sign in.

Nothing is stored, so every worker knows a session, it outlasts a restart, and it ends when its token is removed.
"""

import hmac

from spanwatch.common import clock
from spanwatch.settings.tokens import Holder, Tokens

COOKIE = "spanwatch-session"
SESSION_SECONDS = 7 * 86400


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
