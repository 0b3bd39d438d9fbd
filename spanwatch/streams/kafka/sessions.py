"""Renews SASL sessions before they expire (KIP-368), which aiokafka does not do.

A broker hangs up on the first request after a session's end, and that would look like an outage.
"""

import asyncio
import time
from collections.abc import Awaitable
from math import inf
from typing import Any

import aiokafka.conn
from aiokafka.errors import KafkaConnectionError
from aiokafka.protocol.admin import SaslAuthenticateRequest, SaslHandShakeRequest

_RENEW_AT = 0.8  # of a session's life
_SOONEST_SECONDS = 1.1  # a broker allows one renewal a second


class RenewingConnection(aiokafka.conn.AIOKafkaConnection):  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._due = inf
        self._renewal: asyncio.Task[None] | None = None

    def send(self, request: Any, expect_response: bool = True) -> Awaitable[Any]:
        if isinstance(request, SaslAuthenticateRequest):
            return self._note_lifetime(super().send(request))
        if time.monotonic() > self._due and not self._renewal:
            self._renewal = asyncio.create_task(self._renew())
        if self._renewal and not isinstance(request, SaslHandShakeRequest):
            return self._send_after(self._renewal, request, expect_response)
        answer: Awaitable[Any] = super().send(request, expect_response)
        return answer

    async def _note_lifetime(self, answer: Awaitable[Any]) -> Any:
        response = await answer
        seconds = getattr(response, "session_lifetime_ms", 0) / 1000
        self._due = time.monotonic() + max(seconds * _RENEW_AT, _SOONEST_SECONDS) if seconds else inf
        return response

    async def _renew(self) -> None:
        """A task of its own, since a caller that gave up half way would leave the connection of no use."""
        try:
            await self._do_sasl_handshake()
        except Exception as error:
            self.close(reason=aiokafka.conn.CloseReason.AUTH_FAILURE, exc=error)
        finally:
            self._renewal = None

    async def _send_after(self, renewal: asyncio.Task[None], request: Any, expect_response: bool) -> Any:
        await asyncio.shield(renewal)
        if not self.connected():
            raise KafkaConnectionError(f"the SASL session with {self.host}:{self.port} could not be renewed")
        return await super().send(request, expect_response)


def renew_sessions() -> None:
    """For every client in this process, Faust's too. aiokafka has no other way to choose the class."""
    aiokafka.conn.AIOKafkaConnection = RenewingConnection
