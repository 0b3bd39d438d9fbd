"""Reduces the GenAI events among OTLP logs to Steps, which the engine joins to the spans that they tell of.

Some instrumentors send a record for each message: those of the prompt as a call starts, and the reply as it ends.
Half a prompt would show an old turn as the last one, so those records wait in memory until the reply comes.
"""

from collections import OrderedDict, defaultdict
from typing import NamedTuple

from google.protobuf.message import DecodeError
from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from spanwatch.content.values import Value, parse, to_json
from spanwatch.intake.otlp import log_records, otlp_json
from spanwatch.intake.otlp.decoding import Intake, Undecodable, own_fault
from spanwatch.intake.otlp.log_records import DETAILS_EVENT, EVALUATION_EVENT, LogEvent
from spanwatch.protocol.stamps import LOG_SOURCE
from spanwatch.protocol.step import Step
from spanwatch.spans.vocabulary import CHOICE_EVENT, MESSAGE_EVENTS

PROMPT_SECONDS = 300
PROMPT_BYTES = 64 * 2**20
_EVENT_BYTES = 500  # besides its content
_OPENING_ROLES = ("system", "user")
_CONTENT = "gen_ai.event.content"

CallKey = tuple[bytes, bytes]  # the trace and the span


class MessageEvent(NamedTuple):
    """A log's event, as it would stand on a span."""

    name: str
    attributes: dict[str, Value]


class DecodedLogs(Struct):
    steps: list[Step] = []
    read: int = 0
    dropped: int = 0
    unanswered: dict[CallKey, list[MessageEvent]] = {}  # this request's part of prompts that have no reply yet
    answered: list[CallKey] = []


class _OpenPrompt(Struct):
    since: float
    events: list[MessageEvent] = []
    size: int = 0


class LogIntake:
    def __init__(self) -> None:
        self._open: OrderedDict[CallKey, _OpenPrompt] = OrderedDict()
        self._size = 0

    def decode(self, intake: Intake, data: bytes, is_json: bool, arrival: float) -> DecodedLogs:
        """Raises Undecodable. It changes nothing here, so that a request that is refused can be sent again."""
        try:
            records = list((log_records.from_json if is_json else log_records.from_protobuf)(data))
        except (DecodeError, TypeError, KeyError, ValueError, RecursionError) as error:
            form = f"JSON request for logs: {otlp_json.explain(error)}" if is_json else "protobuf request for logs"
            raise Undecodable(f"not an OTLP {form}") from None
        events = [record for record in records if record and _can_be_placed(record)]
        decoded = DecodedLogs(read=len(events), dropped=len(records) - len(events))
        calls: dict[CallKey, list[LogEvent]] = defaultdict(list)
        try:
            for event in events:
                if event.name == EVALUATION_EVENT:
                    decoded.steps += _evaluation(intake, event, arrival)
                else:
                    calls[event.trace_id, event.span_id].append(event)
            for key, own in calls.items():
                self._add_call(decoded, intake, key, own, arrival)
        except Exception as error:
            raise Undecodable(own_fault(error)) from None
        return decoded

    def accept(self, decoded: DecodedLogs, now: float) -> int:
        """Once the request's steps are saved. Returns how many prompts it had to drop for room."""
        for key in decoded.answered:
            self._forget(key)
        for key, events in decoded.unanswered.items():
            prompt = self._open.setdefault(key, _OpenPrompt(now))
            size = sum(_EVENT_BYTES + len(str(event.attributes[_CONTENT])) for event in events)
            prompt.events += events
            prompt.size += size
            self._size += size
        before = len(self._open)
        while self._size > PROMPT_BYTES:
            self._forget(next(iter(self._open)))
        return before - len(self._open)

    def expire(self, now: float) -> float | None:
        """Drops the prompts that have had no reply, and returns the seconds until the next is due."""
        while self._open:
            key, oldest = next(iter(self._open.items()))
            if now < oldest.since + PROMPT_SECONDS:
                return oldest.since + PROMPT_SECONDS - now
            self._forget(key)
        return None

    def _forget(self, key: CallKey) -> None:
        if prompt := self._open.pop(key, None):
            self._size -= prompt.size

    def _add_call(self, decoded: DecodedLogs, intake: Intake, key: CallKey, own: list[LogEvent], now: float) -> None:
        events = list(map(_as_on_a_span, own))
        if all(event.name in MESSAGE_EVENTS for event in events):
            decoded.unanswered[key] = events
            return
        decoded.answered.append(key)
        if key in self._open:
            events[:0] = self._open[key].events
        if MESSAGE_EVENTS.get(events[0].name) not in _OPENING_ROLES:  # its start was lost, or went to another server
            events = [event for event in events if event.name not in MESSAGE_EVENTS]
        decoded.steps += _messages(intake, own[-1], events, now)


def _can_be_placed(event: LogEvent) -> bool:
    """An evaluation may be of a whole trace. Messages belong to one span."""
    has_span = len(event.span_id) == 8 and any(event.span_id)
    return len(event.trace_id) == 16 and any(event.trace_id) and (has_span or event.name == EVALUATION_EVENT)


def _as_on_a_span(event: LogEvent) -> MessageEvent:
    if event.name == DETAILS_EVENT:
        return MessageEvent(event.name, _fields(event))
    body = parse(event.body)
    if type(body) is not dict:
        body = {"content": event.body} if event.body else event.attributes
    attributes: dict[str, Value] = {_CONTENT: to_json(body)}
    if event.name == CHOICE_EVENT:
        attributes["finish_reason"] = otlp_json.flat(body.get("finish_reason"))
    return MessageEvent(event.name, attributes)


def _fields(event: LogEvent) -> dict[str, Value]:
    """The conventions put them in the attributes, and some instrumentors in the body."""
    body = parse(event.body)
    in_body = {key: otlp_json.flat(value) for key, value in body.items()} if type(body) is dict else {}
    return in_body | event.attributes


def _evaluation(intake: Intake, event: LogEvent, arrival: float) -> list[Step]:
    scores = intake.reader.read(event.scope, "", {}, [MessageEvent(event.name, _fields(event))], None).scores
    if not scores:
        return []
    step = _step(intake, event, f"{event.nanoseconds} {scores}", arrival)
    step.kind, step.name, step.scores = "evaluation", next(iter(scores)), scores
    return [step]


def _messages(intake: Intake, reply: LogEvent, events: list[MessageEvent], arrival: float) -> list[Step]:
    attributes: dict[str, Value] = {"gen_ai.operation.name": "chat"}
    call = intake.reader.read(reply.scope, "", attributes, events, None)
    step = _step(intake, reply, "messages", arrival)
    step.dialogue, step.finish = call.dialogue, call.finish
    if intake.tap:
        call.trace_id, call.span_id, call.parent_id = step.trace_id, step.parent_id, step.span_id
        call.agent, call.start, call.end, call.arrival = step.agent, step.start, step.end, arrival
        intake.tap(call, intake.reader.content(reply.scope, "", attributes, events, None, 0))
    return [step] if step.dialogue else []


def _step(intake: Intake, event: LogEvent, identity: str, arrival: float) -> Step:
    """A child of the span that the event tells of. The same event gets the same id, so it counts once."""
    span_id = xxh3_64_hexdigest(event.span_id + identity.encode())
    parent_id = event.span_id.hex() if len(event.span_id) == 8 and any(event.span_id) else span_id
    agent, time = intake.reader.resource(event.resource)[0], event.nanoseconds / 1e9 or arrival
    return Step(event.trace_id.hex(), span_id, parent_id, agent, "other", "messages", time, time, arrival, LOG_SOURCE)
