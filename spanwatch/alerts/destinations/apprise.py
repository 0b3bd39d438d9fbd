"""Any service that Apprise knows: e-mail, Teams, Discord, Telegram and many more."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pydantic import SecretStr, field_validator

from spanwatch.alerts.destinations.base import Chat, Retry, Transport
from spanwatch.alerts.message import Message
from spanwatch.alerts.secret import Secret
from spanwatch.alerts.text import plain_text

try:
    import apprise
except ImportError:
    raise ImportError("it needs an extra: pip install 'spanwatch[apprise]'") from None

# Their logs repeat URLs and the answers of services.
for _logger in ("apprise", "urllib3"):
    logging.getLogger(_logger).setLevel(logging.CRITICAL)

_TYPES = {"info": "info", "warning": "warning", "critical": "failure", "resolved": "success", "digest": "info"}
_PAGERS = {"pagerduty", "pagertree", "opsgenie", "jira", "signl4", "spike", "splunk", "victorops"}
_BOTS = {"NotifyFeishu", "NotifyLark", "NotifyDingTalk", "NotifyWeComBot"}


class Apprise(Chat):
    url: Secret  # in Apprise's notation

    @field_validator("url")
    @classmethod
    def _check(cls, url: SecretStr) -> SecretStr:
        # With several, a retry for one would repeat the message to the others.
        if len(services := apprise.Apprise(url.get_secret_value())) != 1:
            raise ValueError("must be one URL that Apprise knows")
        if type(services[0]).__name__ in _BOTS and tuple(map(int, apprise.__version__.split(".")[:2])) < (2, 5):
            raise ValueError("needs Apprise 2.5 or later, since earlier ones count this bot's rejections as delivered")
        return url

    def is_chat(self) -> bool:
        return self.url.get_secret_value().partition(":")[0].lower() not in _PAGERS

    takes_digest = is_chat

    async def send(self, message: Message, transport: Transport) -> None:
        title, _, body = message.whole(plain_text).partition("\n")
        notify = partial(
            apprise.Apprise(self.url.get_secret_value()).notify,
            title=title,
            body=body,
            notify_type=_TYPES[message.severity if message.status == "firing" else message.status],
            body_format="text",
        )
        # Not the loop's shared threads, where a hung service would hold up name look-ups for the others.
        thread = ThreadPoolExecutor(1)
        try:
            if not await asyncio.get_running_loop().run_in_executor(thread, notify):
                raise Retry("Apprise could not deliver it")
        finally:
            thread.shutdown(wait=False)
