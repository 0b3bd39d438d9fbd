"""Turns `[kafka]` into aiokafka's arguments."""

import ssl
from typing import Any

from spanwatch.agent.transport.oauth import OAuthLogin
from spanwatch.common.errors import UserError
from spanwatch.settings import KafkaSettings
from spanwatch.streams.kafka.sessions import renew_sessions
from spanwatch.streams.kafka.tokens import token_source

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
        options["sasl_oauth_token_provider"] = OAuthLogin(token_source(settings), settings.sasl_extensions)
    elif settings.sasl and settings.password:
        options["sasl_mechanism"] = settings.sasl
        options["sasl_plain_username"] = settings.username
        options["sasl_plain_password"] = settings.password.get_secret_value()
    return options
