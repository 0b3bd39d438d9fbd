"""The group bots of Feishu (Lark), DingTalk and WeCom. They answer 200 to all, with the verdict in the body."""

import base64
import hmac
from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec

from spanwatch.alerts.destinations.base import Chat, Refused, Retry, Transport
from spanwatch.alerts.message import Message
from spanwatch.alerts.secret import Secret, SecretUrl
from spanwatch.alerts.text import clip, plain_text
from spanwatch.common import clock

_TWENTY_A_MINUTE = 0.24  # a second, with room for the first burst
_LINE_LIMITS = (1000, 400, 200, 100, 50)  # characters, tried in turn until a message fits
_CHECK_KEYWORD = "set `keyword` to one of the bot's keywords"
_CHECK_SECRET = "check `secret`, and this server's clock"
_CHECK_URL = "no such bot: check its URL, and that it is still in the group"


class Bot(Chat):
    url: SecretUrl  # the bot's webhook, as it is
    keyword: str = ""  # ends each message, for a bot that takes only those with its keyword

    most_bytes: ClassVar[int]
    code_key: ClassVar[str] = "errcode"
    waits: ClassVar[dict[int, float]]  # the codes that mean "later", and how many seconds later
    cures: ClassVar[dict[int, str]]  # the text of an answer may repeat the URL, so it is not passed on

    @abstractmethod
    def request(self, text: str) -> tuple[str, dict[str, Any]]:
        """The URL and the body."""

    async def send(self, message: Message, transport: Transport) -> None:
        answer = await transport.ask(*self.request(self._text(message)))
        name = type(self).__name__
        try:
            code = int(msgspec.json.decode(answer, type=dict[str, Any])[self.code_key])
        except (ValueError, KeyError, TypeError):
            raise Retry(f"the answer is not that of a {name} bot") from None
        if code in self.waits:
            raise Retry(f"{name} is busy or limits the rate (code {code})", after=self.waits[code])
        if code:
            cure = f": {self.cures[code]}" if code in self.cures else ""
            raise Refused(f"{name} refused it with code {code}{cure}")

    def _text(self, message: Message) -> str:
        """Long lines are cut first, so that the links and the advice stay."""
        ending = f"\n{self.keyword}" if self.keyword else ""
        room = self.most_bytes - len(ending.encode())
        for limit in _LINE_LIMITS:
            text = message.whole(partial(_line, limit)).encode()
            if len(text) <= room:
                break
        return text[:room].decode(errors="ignore") + ending


class Feishu(Bot):
    secret: Secret | None = None  # if the bot checks signatures
    per_second: ClassVar[float] = 0.9  # with a burst, within its 5 a second and 100 a minute
    most_bytes: ClassVar[int] = 9000  # of 20 KB for the body, where JSON may double a character
    code_key: ClassVar[str] = "code"
    waits: ClassVar[dict[int, float]] = {11232: 10}
    cures: ClassVar[dict[int, str]] = {
        19001: _CHECK_URL,
        19021: _CHECK_SECRET,
        19022: "add this server's address to the bot's allowed ones",
        19024: _CHECK_KEYWORD,
    }

    def request(self, text: str) -> tuple[str, dict[str, Any]]:
        body: dict[str, Any] = {"msg_type": "text", "content": {"text": text}}
        if self.secret:
            seconds = str(int(clock.now()))
            body |= {"timestamp": seconds, "sign": _sign(f"{seconds}\n{self.secret.get_secret_value()}", "")}
        return self.url.get_secret_value(), body


class DingTalk(Bot):
    secret: Secret | None = None  # if the bot checks signatures
    per_second: ClassVar[float] = _TWENTY_A_MINUTE
    most_bytes: ClassVar[int] = 9000
    waits: ClassVar[dict[int, float]] = {-1: 0, 130101: 600, 410100: 600}  # it shuts a fast sender out for 10 min
    cures: ClassVar[dict[int, str]] = {
        310000: f"its security settings: {_CHECK_SECRET}, or {_CHECK_KEYWORD}, or allow this server's address",
        **dict.fromkeys((300005, 400013, 400101, 400102, 400106), _CHECK_URL),
    }

    def request(self, text: str) -> tuple[str, dict[str, Any]]:
        url = urlsplit(self.url.get_secret_value())
        if self.secret:
            secret, milliseconds = self.secret.get_secret_value(), str(int(clock.now() * 1000))
            signed = {"timestamp": milliseconds, "sign": _sign(secret, f"{milliseconds}\n{secret}")}
            url = url._replace(query=urlencode(dict(parse_qsl(url.query)) | signed))
        return url.geturl(), {"msgtype": "text", "text": {"content": text}}


class WeCom(Bot):
    per_second: ClassVar[float] = _TWENTY_A_MINUTE
    most_bytes: ClassVar[int] = 2048
    waits: ClassVar[dict[int, float]] = {-1: 0, 45009: 60}
    cures: ClassVar[dict[int, str]] = {93000: _CHECK_URL}

    def request(self, text: str) -> tuple[str, dict[str, Any]]:
        return self.url.get_secret_value(), {"msgtype": "text", "text": {"content": text}}


def _line(limit: int, text: str) -> str:
    return plain_text(clip(text, limit))


def _sign(key: str, text: str) -> str:
    return base64.b64encode(hmac.digest(key.encode(), text.encode(), "sha256")).decode()
