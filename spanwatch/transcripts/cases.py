"""A recorded run as a case for a regression set: what to give the agent, and what it did with that."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from spanwatch.history.views.detail import RunDetail
from spanwatch.recording.transcript import RecordedMessage
from spanwatch.transcripts.conversation import ConversationView

# The format has no place for a result that answers no call, such as a framework's complaint, but the user's.
_ROLES = {"system": "system", "user": "user", "model": "assistant", "result": "user"}


class CaseCall(Struct):
    tool: str
    arguments: str | None
    result: str | None = None
    failed: bool = False


class CaseFinding(Struct):
    detector: str
    action: str
    summary: str
    right: bool | None  # a person's verdict


class RegressionCase(Struct):
    trace_id: str
    run_id: str
    agent: str
    dimensions: dict[str, str]
    input: list[dict[str, Any]]  # what the agent had before its first step, as OpenAI's chat messages
    calls: list[CaseCall]
    answer: str | None
    unsupported: list[str]  # the specifics of the answer that have no source
    findings: list[CaseFinding]
    killed: bool
    scores: dict[str, float]
    complete: bool  # nothing was cut or left out for size


def case_of(conversation: ConversationView, detail: RunDetail) -> RegressionCase:
    messages, run = conversation.messages, detail.run
    given = next((place for place, message in enumerate(messages) if _is_own_work(message)), len(messages))
    answer = _last_answer(conversation)
    words = None if answer is None else messages[answer].text
    unsupported = [one for one in conversation.citations if one.message == answer and one.standing == "unsupported"]
    return RegressionCase(
        trace_id=run.trace_id,
        run_id=run.run_id,
        agent=run.agent,
        dimensions=run.dimensions,
        input=chat_messages(list(enumerate(messages[:given]))),
        calls=_calls(messages),
        answer=words,
        unsupported=[words[one.start : one.end] for one in unsupported] if words else [],
        findings=[
            CaseFinding(found.detector, found.action, found.summary, detail.verdicts.get(found.id))
            for found in detail.findings
        ],
        killed=run.killed,
        scores=detail.judge_scores,
        complete=not any(message.cut or message.role == "gap" for message in messages),
    )


def chat_messages(messages: Sequence[tuple[int, RecordedMessage]]) -> list[dict[str, Any]]:
    """In OpenAI's chat format. Each message comes with its place, from which a call takes its id."""
    chat: list[dict[str, Any]] = []
    for place, message in messages:
        if message.role == "call":
            if not chat or chat[-1]["role"] != "assistant":
                chat.append({"role": "assistant", "content": None})
            function = {"name": message.tool, "arguments": message.text}
            chat[-1].setdefault("tool_calls", []).append(
                {"id": f"call_{place}", "type": "function", "function": function}
            )
        elif message.call is not None:
            chat.append({"role": "tool", "tool_call_id": f"call_{message.call}", "content": message.text})
        elif message.role != "gap":
            chat.append({"role": _ROLES[message.role], "content": message.text})
    return chat


def _is_own_work(message: RecordedMessage) -> bool:
    return message.role not in ("system", "user") and not message.earlier


def _last_answer(conversation: ConversationView) -> int | None:
    """None if the run went on after it, as it does after a sub-agent's."""
    messages = conversation.messages
    last = max((place for place, message in enumerate(messages) if message.role in ("model", "call")), default=None)
    return last if last is not None and last in conversation.answers and not messages[last].earlier else None


def _calls(messages: Sequence[RecordedMessage]) -> list[CaseCall]:
    calls: dict[int | None, CaseCall] = {}
    for place, message in enumerate(messages):
        if message.role == "call" and not message.earlier:
            calls[place] = CaseCall(message.tool, message.text)
        elif message.role == "result" and (call := calls.get(message.call)):
            call.result, call.failed = message.text, message.failed
    return list(calls.values())
