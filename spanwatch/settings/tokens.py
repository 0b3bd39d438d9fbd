"""The `[server.tokens]` table: who holds which token."""

import re
from functools import cached_property
from hashlib import sha256
from typing import Annotated, Literal, NamedTuple, Self, get_args

from pydantic import AfterValidator, model_validator

from spanwatch.alerts.secret import Secret
from spanwatch.common.section import Section

TokenRole = Literal["agent", "reader", "content", "operator"]
LONGEST_NAME = 100


def _check_token(token: Secret) -> Secret:
    if not re.fullmatch(r"[!-~]+", token.get_secret_value()):
        raise ValueError("must be printable ASCII with no spaces")
    return token


def _check_name(name: str) -> str:
    if not (name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
        raise ValueError(f"a token's name is one line of at most {LONGEST_NAME} characters")
    return name


Token = Annotated[Secret, AfterValidator(_check_token)]


class Holder(NamedTuple):
    role: TokenRole
    token: Secret
    name: str = ""  # a token that a team shares has none

    def may(self, needed: TokenRole) -> bool:
        return self.role in (needed, "operator") or (self.role, needed) == ("content", "reader")


class NamedToken(Section):
    role: TokenRole  # what its holder may do
    token: Token  # with it, the audit log shows the name as verified


class Tokens(Section):
    agent: Token | None = None  # the shared token of those who send spans and take signals
    reader: Token | None = None  # the shared token of those who only look
    content: Token | None = None  # the shared token of those who may also read recordings
    operator: Token | None = None  # the shared token of those who may do everything
    named: dict[Annotated[str, AfterValidator(_check_name)], NamedToken] = {}

    @cached_property
    def holders(self) -> list[Holder]:
        shared = [Holder(role, token) for role in get_args(TokenRole) if (token := getattr(self, role))]
        return shared + [Holder(named.role, named.token, name) for name, named in self.named.items()]

    def holder_of(self, token: str) -> Holder | None:
        return self._by_digest.get(_digest(token))

    @cached_property
    def _by_digest(self) -> dict[bytes, Holder]:
        """By digest, so that the time that a lookup takes tells nothing about a token."""
        return {_digest(holder.token.get_secret_value()): holder for holder in self.holders}

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len(self._by_digest) < len(self.holders):
            raise ValueError("each role and each name needs a token of its own")
        return self


def _digest(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()
