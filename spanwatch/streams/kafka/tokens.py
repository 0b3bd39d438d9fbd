"""Where the server gets a token for each connection to Kafka: a file, an OAuth endpoint, or AWS's signer."""

import asyncio
from functools import partial

import aiohttp

from spanwatch.agent.transport.oauth import TokenSource
from spanwatch.common.errors import UserError
from spanwatch.settings import KafkaSettings


def token_source(settings: KafkaSettings) -> TokenSource:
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
