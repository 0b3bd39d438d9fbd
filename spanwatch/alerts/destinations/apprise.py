"""Any service that Apprise knows: e-mail, Teams, Discord, Telegram and many more."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ClassVar

from pydantic import SecretStr, field_validator

from spanwatch.alerts.destinations.base import Destination, Retry, Transport
from spanwatch.alerts.message import Message
from spanwatch.alerts.secret import Secret
from spanwatch.alerts.text import inert, no_tags

try:
    import apprise
except ImportError:
    raise ImportError("it needs an extra: pip install 'spanwatch[apprise]'") from None

# Their logs repeat URLs and the answers of services.
for _logger in ("apprise", "urllib3"):
    logging.getLogger(_logger).setLevel(logging.CRITICAL)

_TYPES = {"info": "info", "warning": "warning", "critical": "failure", "resolved": "success"}


class Apprise(Destination):
    url: Secret
    per_second: ClassVar[float] = 1

    @field_validator("url")
    @classmethod
    def _check(cls, url: SecretStr) -> SecretStr:
        # With several, a retry for one would repeat the message to the others.
        if len(apprise.Apprise(url.get_secret_value())) != 1:
            raise ValueError("must be one URL that Apprise knows")
        return url

    async def send(self, message: Message, transport: Transport) -> None:
        notify = partial(
            apprise.Apprise(self.url.get_secret_value()).notify,
            title=no_tags(inert(message.title)),
            body="\n".join([no_tags(message.text()), *(f"{label}: {url}" for label, url in message.labelled_links())]),
            notify_type=_TYPES[message.severity if message.status == "firing" else "resolved"],
            body_format="text",
        )
        # Not the loop's shared threads, where a hung service would hold up name look-ups for the others.
        thread = ThreadPoolExecutor(1)
        try:
            if not await asyncio.get_running_loop().run_in_executor(thread, notify):
                raise Retry("Apprise could not deliver it")
        finally:
            thread.shutdown(wait=False)
