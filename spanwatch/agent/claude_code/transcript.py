"""Reads what only the transcript tells: each model call's usage, and which tool calls failed or were denied.

Its format is not documented, so a line that cannot be read is passed over, and the hook works without any.
"""

import json
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from spanwatch.protocol.step import Step

# Claude Code writes its transcript about a tenth of a second late.
PATIENCE = 0.3
POLL_SECONDS = 0.005
NO_MODEL = "<synthetic>"  # on a message that Claude Code wrote itself


class CacheCreation(Struct):
    ephemeral_1h_input_tokens: int | None = None


class ServerToolUse(Struct):
    web_search_requests: int = 0


class TranscriptUsage(Struct):
    input_tokens: int = 0  # beside the cache's
    output_tokens: int = 0
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_creation: CacheCreation | None = None
    server_tool_use: ServerToolUse | None = None
    speed: str | None = None
    iterations: "list[TranscriptUsage] | None" = None  # the turns that the provider took within this call
    type: str = ""  # of an iteration
    model: str | None = None  # of an iteration

    def fill(self, step: Step) -> None:
        step.provider, step.service_tier = "anthropic", "fast" if self.speed == "fast" else ""
        step.cached_input_tokens = self.cache_read_input_tokens or 0
        step.cache_write_tokens = self.cache_creation_input_tokens or 0
        if self.cache_creation:
            step.cache_write_1h_tokens = self.cache_creation.ephemeral_1h_input_tokens or 0
        step.input_tokens = self.input_tokens + step.cached_input_tokens + step.cache_write_tokens
        step.output_tokens = self.output_tokens
        if self.server_tool_use and self.server_tool_use.web_search_requests:
            step.units = {"web_searches": self.server_tool_use.web_search_requests}


class ContentBlock(Struct):
    tool_use_id: str = ""
    is_error: bool | None = None
    text: str = ""


class TranscriptMessage(Struct):
    id: str = ""
    model: str = ""
    stop_reason: str | None = None
    usage: TranscriptUsage | None = None
    content: list[ContentBlock] | str = ""


class Line(Struct):
    timestamp: datetime
    message: TranscriptMessage


class News(Struct):
    """What a transcript holds past some offset."""

    offset: int  # where to go on from
    replies: dict[str, Line] = {}  # by the message's id; each block of a reply has a line, and the last counts
    outcomes: dict[str, tuple[float, bool]] = {}  # by the tool call's id: when it ended, and whether it failed


def locate(main_transcript: str | None, agent_id: str) -> Path | None:
    if not main_transcript:
        return None
    path = Path(main_transcript)
    if agent_id:
        name = f"agent-{agent_id}.jsonl"
        return next((found for found in path.with_suffix("").rglob("*.jsonl") if found.name == name), None)
    return path if path.is_file() else None


def read(path: Path | None, offset: int, awaited: Collection[str] = ()) -> News:
    """Waits a moment for the outcomes of the `awaited` tool calls."""
    news, deadline = News(offset), time.monotonic() + PATIENCE
    while path:
        _read_on(path, news)
        if news.outcomes.keys() >= set(awaited) or time.monotonic() > deadline:
            break
        time.sleep(POLL_SECONDS)
    return news


def _read_on(path: Path, news: News) -> None:
    with path.open("rb") as file:
        file.seek(news.offset)
        for text in file:
            if not text.endswith(b"\n"):
                return
            news.offset += len(text)
            if b'"usage"' in text or b'"tool_use_id"' in text:
                with suppress(ValueError, RecursionError):
                    _note(msgspec.convert(json.loads(text), Line), news)


def _note(line: Line, news: News) -> None:
    message = line.message
    if message.usage and message.model != NO_MODEL:
        news.replies[message.id] = line
    elif isinstance(message.content, list):
        for block in message.content:
            news.outcomes[block.tool_use_id] = line.timestamp.timestamp(), bool(block.is_error)
