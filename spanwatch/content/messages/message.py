"""One message of a conversation, in a form that is the same for every API and instrumentor."""

from typing import Any, Literal

from msgspec import Struct

from spanwatch.protocol.stamps import HINT_PREFIX

Role = Literal["system", "user", "assistant", "tool"]


class RequestedCall(Struct):
    id: str
    tool: str
    arguments: Any  # text or parsed JSON; None if unknown


class ToolResult(Struct):
    id: str
    tool: str  # few formats say
    value: Any  # text or parsed JSON; None if unknown
    failed: bool = False
    shared: bool = False  # one text for all of its turn's calls


class ChatMessage(Struct):
    role: Role
    # All else that it holds, in order: text, the bytes of a picture or a file, and None for a part that is unknown.
    shown: list[str | bytes | None] = []
    calls: list[RequestedCall] = []
    results: list[ToolResult] = []

    @property
    def from_user(self) -> bool:
        """Some formats put tool results in a "user" message. Text beside them comes from the agent's own code."""
        return self.role == "user" and not self.results

    def without_hint(self) -> "ChatMessage":
        """A hint of ours is no news, and no user has written it."""
        if self.shown and type(last := self.shown[-1]) is str and last.startswith(HINT_PREFIX):
            return ChatMessage(self.role if self.shown[1:] else "system", self.shown[:-1], self.calls, self.results)
        return self
