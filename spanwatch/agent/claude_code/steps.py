"""Makes a worker's Steps. Content is reduced here, and goes no further."""

import time
from collections.abc import Iterator

from spanwatch.agent import environment
from spanwatch.agent.claude_code.events import ToolUse
from spanwatch.agent.claude_code.session import SessionAgent, digest
from spanwatch.agent.claude_code.transcript import Line, News, TranscriptMessage
from spanwatch.content.values import finish, label
from spanwatch.protocol.step import Dialogue, Kind, Step

DIALECT = "claude_code"


def model_calls(worker: SessionAgent, news: News) -> list[Step]:
    """Moves the worker on past them. A resumed session's transcript also holds replies from before the run."""
    worker.offset = news.offset
    lines = (line for line in news.replies.values() if line.timestamp.timestamp() >= worker.start)
    return [step for line in lines for step in _reply_calls(worker, line)]


def _reply_calls(worker: SessionAgent, line: Line) -> Iterator[Step]:
    message, end = line.message, line.timestamp.timestamp()
    start = min(worker.latest, end)
    assert message.usage
    # The provider may ask a second model within the call, and leaves its tokens out of the call's own.
    for number, usage in enumerate(message.usage.iterations or ()):
        if usage.type == "advisor_message":
            step = call_step(worker, "model", usage.model or message.model, f"{message.id}/{number}", start, start)
            usage.fill(step)
            step.actor = "advisor"
            yield step
    step = call_step(worker, "model", message.model, message.id, start, end)
    message.usage.fill(step)
    step.finish = finish(message.stop_reason or "")
    step.truncated = step.finish == "length"
    step.dialogue = None if step.finish == "tool_calls" else _checked(message)
    yield step


def _checked(message: TranscriptMessage) -> Dialogue | None:
    """The transcript lacks the system prompt, so an answer is only read for its ending and an admission."""
    from spanwatch.spans.messages.dialogue import read_dialogue

    text = message.content if isinstance(message.content, str) else "".join(block.text for block in message.content)
    dialogue = read_dialogue(None, text, phrases=environment.phrases())
    return Dialogue(answer=dialogue.answer, ending=dialogue.ending) if dialogue and text else None


def tool_calls(worker: SessionAgent, news: News, calls: list[ToolUse]) -> list[Step]:
    """The calls that one reply asked for. They all start as that reply ends, which shows that they are one turn."""
    now = time.time()
    start = worker.latest if news.replies else now
    return [_tool_call(worker, call, start, *news.outcomes.get(call.tool_use_id, (now, False))) for call in calls]


def _tool_call(worker: SessionAgent, call: ToolUse, start: float, end: float, failed: bool) -> Step:
    from spanwatch.spans.messages.dialogue import read_dialogue  # slow to load, and most events have no use for it

    use = {"type": "tool_use", "id": call.tool_use_id, "name": call.tool_name, "input": call.tool_input}
    result = {"type": "tool_result", "tool_use_id": call.tool_use_id, "content": call.tool_response, "is_error": failed}
    messages = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    dialogue = read_dialogue(messages, phrases=environment.phrases())
    assert dialogue
    [exchange] = dialogue.exchanges
    step = call_step(worker, "tool", exchange.tool, call.tool_use_id, start, max(start, end))
    step.arguments, step.result, step.failed = exchange.arguments, exchange.result, exchange.failed
    step.empty = bool(step.result and step.result.empty and not step.failed)
    return step


def ending(worker: SessionAgent) -> Step:
    """The worker's own span: the run's root, or a sub-agent's."""
    worker.ended = True
    ids = worker.trace_id, worker.span_id, worker.parent_id
    return Step(*ids, "", "agent", worker.name, worker.start, worker.latest, 0.0, dialect=DIALECT, killed=worker.killed)


def call_step(worker: SessionAgent, kind: Kind, name: str, call_id: str, start: float, end: float) -> Step:
    """A call that is reported twice gets the same span id, so the server counts it once."""
    worker.latest = max(worker.latest, end)
    ids = worker.trace_id, digest(worker.span_id, call_id, str(end)), worker.span_id
    return Step(*ids, "", kind, label(name), start, end, 0.0, dialect=DIALECT, call_id=label(call_id))
