"""Carries requests for destinations, and names their failures without giving away a URL."""

import os
import re
from asyncio import IncompleteReadError
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from email.utils import parsedate_to_datetime

import aiohttp
import msgspec
from pydantic import SecretStr
from yarl import URL

from spanwatch.alerts.destinations.base import Gone, Refused, Retry
from spanwatch.common import clock

Produce = Callable[[str, bytes, bytes], Awaitable[None]]

TIMEOUT_SECONDS = 15
_LONGEST_WAIT = 3600.0
_LONGEST_ANSWER = 16_384


class Network:
    def __init__(self, session: aiohttp.ClientSession, produce: Produce | None) -> None:
        self._session = session
        self._produce = produce

    async def post(self, url: SecretStr | str, body: object, headers: Mapping[str, str] | None = None) -> None:
        async with self._posted(url, body, headers):
            pass

    async def ask(self, url: SecretStr | str, body: object) -> bytes:
        async with self._posted(url, body, None) as response:
            try:
                return await response.content.readexactly(_LONGEST_ANSWER)
            except IncompleteReadError as shorter:
                return shorter.partial

    @asynccontextmanager
    async def _posted(
        self, url: SecretStr | str, body: object, headers: Mapping[str, str] | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        target = url if isinstance(url, str) else url.get_secret_value()
        data = body if isinstance(body, bytes) else msgspec.json.encode(body)
        try:
            # Exactly as given, because some services sign the text of their URLs.
            exact = URL(target, encoded=target.isascii())
            async with self._session.post(exact, data=data, headers=headers, allow_redirects=False) as response:
                if not 200 <= response.status < 300:
                    raise await _failure(response)
                yield response
        except TimeoutError:
            raise Retry(f"no answer in {TIMEOUT_SECONDS} s") from None
        except aiohttp.ClientSSLError:
            raise Retry("the TLS handshake or its certificate failed") from None
        except aiohttp.ClientConnectorDNSError:
            raise Retry("its host name is not known") from None
        except aiohttp.ClientError as error:
            number = getattr(error, "errno", None)
            raise Retry(os.strerror(number).lower() if number else type(error).__name__) from None
        except ValueError:
            raise Refused("its URL and headers do not make a valid request") from None

    async def produce(self, topic: str, key: bytes, value: bytes) -> None:
        if self._produce is None:
            raise Refused("a kafka destination needs a server that runs with --kafka")
        await self._produce(topic, key, value)


@asynccontextmanager
async def connect(produce: Produce | None) -> AsyncIterator[Network]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # a shared limit would let slow destinations hold up the others
        timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS),
        headers={"Content-Type": "application/json", "User-Agent": "spanwatch"},
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=True,
    ) as session:
        yield Network(session, produce)


async def _failure(response: aiohttp.ClientResponse) -> Exception:
    status = response.status
    reason = f"HTTP {status}"
    # An error page may repeat the URL, so only a bare code such as Slack's channel_is_archived is passed on.
    if code := re.fullmatch(rb"[a-z]+(_[a-z]+)+", await response.content.read(60)):
        reason += f" {code[0].decode()}"
    if status < 400:
        reason += ": redirects are not followed"
    kind = Retry if status in (408, 425, 429) or status >= 500 else Gone if status == 410 else Refused
    return kind(reason, status=status, after=retry_after(response.headers.get("Retry-After", "")))


def retry_after(header: str) -> float:
    """Seconds to wait, from a number or a date."""
    try:
        seconds = float(header) if header[:1].isdigit() else parsedate_to_datetime(header).timestamp() - clock.now()
    except (ValueError, OverflowError):
        return 0.0
    return min(max(seconds, 0.0), _LONGEST_WAIT)
