"""Asks a model at an OpenAI-compatible URL, and trusts nothing in its reply."""

from typing import Annotated, Any

import aiohttp
import msgspec
from msgspec import Meta, Struct
from yarl import URL

from spanwatch.alerts.secret import reveal
from spanwatch.recording.parts import LONGEST_REASON
from spanwatch.settings.judge import JudgeSettings

LARGEST_REPLY = 2**20  # bytes

Score = Annotated[float, Meta(ge=0, le=1)]
Tokens = Annotated[int, Meta(ge=0, le=10**9)]


class NoAssessment(Exception):
    """Its message is ours, and never holds a word of the reply, which could quote the run."""

    def __init__(self, cause: str, free: bool = False) -> None:
        super().__init__(cause)
        self.free = free  # the request cannot have been billed


class Assessment(Struct):
    support: Score | None  # None for a run with no answer
    completion: Score
    reason: str = ""

    def scores(self) -> dict[str, float]:
        named = {"judge_support": self.support, "judge_completion": self.completion}
        return {name: score for name, score in named.items() if score is not None}


class JudgeUsage(Struct):
    prompt_tokens: Tokens = 0
    completion_tokens: Tokens = 0
    total_tokens: Tokens | None = None

    @property
    def output_tokens(self) -> int:
        """Gemini and Grok bill reasoning as output, but show it only in the total."""
        return max(self.completion_tokens, (self.total_tokens or 0) - self.prompt_tokens)


class JudgeReply(Struct):
    choices: list[dict[str, Any]]
    usage: JudgeUsage | None = None

    def assessment(self) -> Assessment:
        """The one JSON object in it, which models tend to put in a code block or after their reasoning."""
        try:
            words = self.choices[0]["message"]["content"].rpartition("</think>")[2]
            found = msgspec.json.decode(words[words.index("{") : words.rindex("}") + 1], type=Assessment)
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
            cut = any(choice.get("finish_reason") == "length" for choice in self.choices)
            raise NoAssessment("its reply ran past judge.reply_tokens" if cut else "it gave no valid scores") from None
        reason = " ".join(found.reason.split())
        found.reason = reason if len(reason) <= LONGEST_REASON else reason[: LONGEST_REASON - 1] + "…"
        return found


async def ask(settings: JudgeSettings, messages: list[dict[str, str]]) -> JudgeReply:
    """Raises NoAssessment."""
    assert settings.url
    base = URL(settings.url.get_secret_value())
    url = base.with_path(f"{base.path.rstrip('/').removesuffix('/chat/completions')}/chat/completions", keep_query=True)
    key = {"Authorization": f"Bearer {settings.api_key.get_secret_value()}"} if settings.api_key else {}
    body = settings.parameters | {"model": settings.model, "messages": messages}
    headers = {"User-Agent": "spanwatch", **key, **reveal(settings.headers)}
    timeout = aiohttp.ClientTimeout(total=settings.timeout_seconds)
    try:
        async with aiohttp.ClientSession(headers=headers, timeout=timeout, trust_env=True) as session:
            status, data = await _post(session, url, body | {"max_tokens": settings.reply_tokens})
            # OpenAI's reasoning models want the limit under its newer name, which many other servers ignore.
            if status == 400 and b"max_completion_tokens" in data:
                status, data = await _post(session, url, body | {"max_completion_tokens": settings.reply_tokens})
    except TimeoutError:
        raise NoAssessment(f"it did not answer within {settings.timeout_seconds:g} s") from None
    except aiohttp.ClientConnectorError:
        raise NoAssessment("judge.url cannot be reached", free=True) from None
    except (aiohttp.ClientError, ValueError) as error:
        raise NoAssessment(f"the request failed with {type(error).__name__}") from None
    if status != 200:
        raise NoAssessment(f"it answered HTTP {status}", free=status < 500)
    try:
        return msgspec.json.decode(data, type=JudgeReply)
    except (ValueError, RecursionError):
        raise NoAssessment("its reply is not a chat completion") from None


async def _post(session: aiohttp.ClientSession, url: URL, body: dict[str, Any]) -> tuple[int, bytes]:
    # A redirect would take the run's content to a host that nobody has named.
    async with session.post(url, json=body, allow_redirects=False) as response:
        data = bytearray()
        async for chunk in response.content.iter_any():
            data += chunk
            if len(data) > LARGEST_REPLY:
                raise NoAssessment("its reply is over 1 MiB")
        return response.status, bytes(data)
