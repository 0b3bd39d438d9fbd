"""Turns `[kafka]` into aiokafka's arguments."""

import ssl
from typing import Any

import aiohttp
from aiokafka.abc import AbstractTokenProvider

from spanwatch.errors import UserError
from spanwatch.settings import KafkaSettings

SESSION_SECONDS = 7  # how long a dead worker's share waits; brokers allow 6 at least
# A consumer's quiet partitions hold up its busy ones for this long at worst.
FETCH_WAIT_MS = 100
GROUP_OPTIONS = {
    "enable_auto_commit": False,
    "auto_offset_reset": "earliest",
    "session_timeout_ms": SESSION_SECONDS * 1000,
    "heartbeat_interval_ms": 1000,
    "rebalance_timeout_ms": 20_000,
    "fetch_max_wait_ms": FETCH_WAIT_MS,
}


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings

    async def token(self) -> str:
        settings = self._settings
        if settings.token_file:
            return settings.token_file.read_text("utf-8-sig").strip()
        assert settings.token_url and settings.username and settings.password
        form = {"grant_type": "client_credentials"} | ({"scope": settings.token_scope} if settings.token_scope else {})
        login = {"Authorization": aiohttp.encode_basic_auth(settings.username, settings.password.get_secret_value())}
        try:
            async with aiohttp.request(
                "POST", settings.token_url, data=form, headers=login, timeout=aiohttp.ClientTimeout(10)
            ) as response:
                if response.status != 200:
                    raise OSError(f"kafka.token_url answered {response.status}")
                return str((await response.json(content_type=None))["access_token"])
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            raise OSError(f"kafka.token_url gave no token: {type(error).__name__}") from None


def client_options(settings: KafkaSettings) -> dict[str, Any]:
    tls = bool(settings.tls or settings.tls_ca or settings.tls_cert)
    options: dict[str, Any] = {
        "bootstrap_servers": (settings.bootstrap or "").split(","),
        "client_id": "spanwatch",
        "request_timeout_ms": 30_000,
        "security_protocol": ("SASL_" if settings.sasl else "") + ("SSL" if tls else "PLAINTEXT"),
    }
    if tls:
        try:
            context = options["ssl_context"] = ssl.create_default_context(cafile=settings.tls_ca)
            if settings.tls_cert:
                context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            raise UserError(f"kafka.tls_ca, tls_cert and tls_key must be PEM files: {error}") from None
    if settings.sasl == "OAUTHBEARER":
        options |= {"sasl_mechanism": settings.sasl, "sasl_oauth_token_provider": _Tokens(settings)}
    elif settings.sasl and settings.password:
        options["sasl_mechanism"] = settings.sasl
        options["sasl_plain_username"] = settings.username
        options["sasl_plain_password"] = settings.password.get_secret_value()
    return options
