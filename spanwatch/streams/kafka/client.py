"""Turns `[kafka]` into aiokafka's arguments, with a source of OAuth tokens where one is needed."""

import asyncio
import ssl
from functools import partial
from typing import Any

import aiohttp

from spanwatch.agent.transport.oauth import OAuthLogin, TokenSource
from spanwatch.common.errors import UserError
from spanwatch.settings.sections import KafkaSettings
from spanwatch.streams.kafka.sessions import renew_sessions

SESSION_SECONDS = 7  # how long a dead worker's share waits; brokers allow 6 at least
GROUP_OPTIONS = {
    "enable_auto_commit": False,
    "auto_offset_reset": "earliest",
    "session_timeout_ms": SESSION_SECONDS * 1000,
    "heartbeat_interval_ms": 1000,
    "rebalance_timeout_ms": 20_000,
}


def client_options(settings: KafkaSettings) -> dict[str, Any]:
    tls = bool(settings.tls or settings.tls_ca or settings.tls_cert or settings.sasl == "AWS_MSK_IAM")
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
    if settings.sasl:
        renew_sessions()
    if settings.by_token:
        options["sasl_mechanism"] = "OAUTHBEARER"
        options["sasl_oauth_token_provider"] = OAuthLogin(_token_source(settings), settings.sasl_extensions)
    elif settings.sasl and settings.password:
        options["sasl_mechanism"] = settings.sasl
        options["sasl_plain_username"] = settings.username
        options["sasl_plain_password"] = settings.password.get_secret_value()
    return options


def _token_source(settings: KafkaSettings) -> TokenSource:
    if settings.sasl == "AWS_MSK_IAM":
        return _aws_signer(settings.aws_region or "")
    if path := settings.token_file:
        return lambda: path.read_text("utf-8-sig").strip()
    return partial(_from_endpoint, settings)


def _aws_signer(region: str) -> TokenSource:
    try:
        from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
    except ImportError:
        raise UserError("AWS_MSK_IAM needs AWS's signer: install spanwatch[msk]") from None

    def sign() -> str:
        try:
            return str(generate_auth_token(region)[0])
        except Exception as error:  # botocore has errors of many kinds
            raise OSError(f"AWS gave no credentials to sign a token with: {error}") from None

    return partial(asyncio.to_thread, sign)


async def _from_endpoint(settings: KafkaSettings) -> str:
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
