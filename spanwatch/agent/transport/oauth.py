"""OAUTHBEARER logins to Kafka, for agents and for the server."""

import inspect
from collections.abc import Awaitable, Callable, Mapping

from aiokafka.abc import AbstractTokenProvider

TokenSource = Callable[[], str | Awaitable[str]]


class OAuthLogin(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, source: TokenSource, extensions: Mapping[str, str] | None = None) -> None:
        self._source, self._extensions = source, dict(extensions or {})

    async def token(self) -> str:
        token = self._source()
        return await token if inspect.isawaitable(token) else token

    def extensions(self) -> dict[str, str]:
        return self._extensions
