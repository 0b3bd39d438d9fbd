"""What Claude Code tells a hook, and the answers that it understands."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from spanwatch.agent.transport.signals import Signal

Answer = dict[str, Any]


class ToolUse(Struct):
    tool_name: str
    tool_use_id: str
    tool_input: Any = None
    tool_response: Any = None  # as the model will see it


class BackgroundTask(Struct):
    type: str = ""
    status: str = ""


class HookEvent(Struct):
    hook_event_name: str
    session_id: str
    transcript_path: str | None = None
    prompt_id: str = ""
    agent_id: str = ""  # only within a sub-agent
    agent_type: str = ""
    prompt: str = ""
    source: str = ""
    reason: str = ""  # why the session has ended
    tool_calls: list[ToolUse] = []
    background_tasks: list[BackgroundTask] = []

    @property
    def is_notification(self) -> bool:
        """Whether this prompt is Claude Code's own, such as the news that a background task has ended."""
        return self.source == "system" or self.prompt.startswith("<task-notification>")

    @property
    def awaits_sub_agents(self) -> bool:
        return any(task.type == "subagent" and task.status in ("running", "pending") for task in self.background_tasks)


def read_event(data: bytes) -> HookEvent:
    try:
        # Of the two parsers, only the standard library's takes the half surrogate pair where JavaScript cuts a text.
        return msgspec.convert(json.loads(data), HookEvent)
    except ValueError as error:
        raise ValueError(f"standard input does not hold an event of Claude Code's: {error}") from None


def stop(event: HookEvent, kill: Signal) -> Answer:
    """The person at the keyboard is told the reason. The model is not, since it may hold text from spans."""
    reason = f"Stopped by spanwatch ({kill.detector}): {kill.reason}"
    if event.hook_event_name == "UserPromptSubmit":
        return {"decision": "block", "reason": reason}
    answer: Answer = {"continue": False, "stopReason": reason}
    if event.hook_event_name == "PreToolUse":
        return answer | _specific(event, permissionDecision="deny", permissionDecisionReason=kill.message)
    return answer


def advise(event: HookEvent, hint: str) -> Answer:
    return _specific(event, additionalContext=hint)


def _specific(event: HookEvent, **fields: str) -> Answer:
    return {"hookSpecificOutput": {"hookEventName": event.hook_event_name} | fields}
