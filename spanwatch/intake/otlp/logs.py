"""Reduces the GenAI events among OTLP logs to Steps, which the engine joins to the spans that they tell of.

Some instrumentors send a record for each message: those of the prompt as a call starts, and the reply as it ends.
Half a prompt would show an old turn as the last one, so those records wait in memory until the reply comes.
"""

from collections import defaultdict
from collections.abc import Iterator

from google.protobuf.message import DecodeError
from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from spanwatch.common.maps import BoundedMap
from spanwatch.content.values import Value, flat, parse, to_json
from spanwatch.intake.otlp import otlp_json, wire
from spanwatch.intake.otlp.decoding import Encoding, Intake, Undecodable, own_fault
from spanwatch.protocol.stamps import LOG_SOURCE
from spanwatch.protocol.step import Step
from spanwatch.spans.dialects.table import DETAILS
from spanwatch.spans.span import DECODED, Span
from spanwatch.spans.vocabulary import CHOICE_EVENT, EVALUATION, MESSAGE_EVENTS

PROMPT_SECONDS = 300
PROMPT_BYTES = 64 * 2**20
_EVENT_BYTES = 500  # besides its content
_OPENING_ROLES = ("system", "user")
_CONTENT = "gen_ai.event.content"
_DETAILS, _EVALUATION = DETAILS.removesuffix("/"), EVALUATION + "result"
_WANTED = frozenset([*MESSAGE_EVENTS, CHOICE_EVENT, _DETAILS, _EVALUATION])
_NAME_KEY = "event.name"  # where the name stood before a record had a field for it

CallKey = tuple[bytes, bytes]  # the trace and the span


class LogEvent(Struct):
    """A log's event, whose attributes are as they would stand on a span."""

    name: str
    attributes: dict[str, Value]
    trace_id: bytes
    span_id: bytes  # empty if it is of a whole trace, as an evaluation may be
    nanoseconds: int
    scope: str
    agent: str


class DecodedLogs(Struct):
    steps: list[Step] = []
    read: int = 0
    dropped: int = 0
    unanswered: dict[CallKey, list[LogEvent]] = {}  # this request's part of prompts that have no reply yet
    answered: list[CallKey] = []


class _OpenPrompt(Struct):
    since: float
    events: list[LogEvent]
    size: int


class LogIntake:
    def __init__(self) -> None:
        self._open: BoundedMap[CallKey, _OpenPrompt] = BoundedMap(
            PROMPT_BYTES, weigh=lambda prompt: prompt.size, expires=lambda prompt: prompt.since + PROMPT_SECONDS
        )

    def decode(self, intake: Intake, data: bytes, is_json: bool, arrival: float) -> DecodedLogs:
        """Raises Undecodable. It changes nothing here, so that a request that is refused can be sent again."""
        try:
            records = list(_records(intake, otlp_json if is_json else wire, data))
        except (DecodeError, TypeError, KeyError, ValueError, RecursionError) as error:
            form = f"JSON request for logs: {otlp_json.explain(error)}" if is_json else "protobuf request for logs"
            raise Undecodable(f"not an OTLP {form}") from None
        except Exception as error:
            raise Undecodable(own_fault(error)) from None
        events = list(filter(None, records))
        decoded = DecodedLogs(read=len(events), dropped=len(records) - len(events))
        calls: dict[CallKey, list[LogEvent]] = defaultdict(list)
        try:
            for event in events:
                if event.name == _EVALUATION:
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
        for key in filter(self._open.__contains__, decoded.answered):
            self._open.drop(key)
        dropped = 0
        for key, events in decoded.unanswered.items():
            before = self._open.take(key) if key in self._open else _OpenPrompt(now, [], 0)
            before.events += events
            size = before.size + sum(_EVENT_BYTES + len(str(event.attributes[_CONTENT])) for event in events)
            dropped += self._open.put(key, _OpenPrompt(before.since, before.events, size))
        return dropped

    def expire(self, now: float) -> float | None:
        """Drops the prompts that have had no reply, and returns the seconds until the next is due."""
        self._open.expire(now)
        return self._open.due - now if self._open else None

    def _add_call(self, decoded: DecodedLogs, intake: Intake, key: CallKey, own: list[LogEvent], now: float) -> None:
        if all(event.name in MESSAGE_EVENTS for event in own):
            decoded.unanswered[key] = own
            return
        decoded.answered.append(key)
        events = self._open[key].events + own if key in self._open else own
        if MESSAGE_EVENTS.get(events[0].name) not in _OPENING_ROLES:  # its start was lost, or went to another server
            events = [event for event in events if event.name not in MESSAGE_EVENTS]
        decoded.steps += _messages(intake, own[-1], events, now)


def _records(intake: Intake, encoding: Encoding, data: bytes) -> Iterator[LogEvent | None]:
    """None for a record that is no GenAI event, or cannot be placed. Only its name and ids are looked at."""
    decode = encoding.SOURCE.decode
    for block in encoding.parse_logs(data).resource_logs or ():
        agent, _ = intake.origin(encoding, block.resource)
        for group in block.scope_logs or ():
            scope = encoding.scope_name(group.scope)
            for name, trace, span, time, raw, body in map(encoding.record_fields, group.log_records or ()):
                name = name or (_NAME_KEY in raw and decode(raw[_NAME_KEY]))
                span = span if len(span) == 8 and any(span) else b""
                if name in _WANTED and len(trace) == 16 and any(trace) and (span or name == _EVALUATION):
                    attributes = _as_on_a_span(name, {key: decode(raw[key]) for key in raw}, decode(body))
                    yield LogEvent(name, attributes, trace, span, time, scope, agent)
                else:
                    yield None


def _as_on_a_span(name: str, attributes: dict[str, Value], text: Value) -> dict[str, Value]:
    body = parse(text)
    if name in (_DETAILS, _EVALUATION):  # the conventions use the attributes, and some instrumentors the body
        return {key: flat(value) for key, value in body.items()} | attributes if type(body) is dict else attributes
    if type(body) is not dict:
        body = {"content": text} if text else attributes
    finish = {"finish_reason": flat(body.get("finish_reason"))} if name == CHOICE_EVENT else {}
    return {_CONTENT: to_json(body), **finish}


def _evaluation(intake: Intake, event: LogEvent, arrival: float) -> list[Step]:
    scores = intake.reader.read(Span(DECODED, event.scope, "", {}, [event])).scores
    if not scores:
        return []
    step = _step(event, f"{event.nanoseconds} {scores}", arrival)
    step.kind, step.name, step.scores = "evaluation", next(iter(scores)), scores
    return [step]


def _messages(intake: Intake, reply: LogEvent, events: list[LogEvent], arrival: float) -> list[Step]:
    span = Span(DECODED, reply.scope, "", {"gen_ai.operation.name": "chat"}, events)
    call, step = intake.reader.read(span), _step(reply, "messages", arrival)
    step.dialogue, step.finish = call.dialogue, call.finish
    if intake.tap:
        call.trace_id, call.span_id, call.parent_id = step.trace_id, step.parent_id, step.span_id
        call.agent, call.start, call.end, call.arrival = step.agent, step.start, step.end, arrival
        intake.tap(call, intake.reader.content(span))
    return [step] if step.dialogue else []


def _step(event: LogEvent, identity: str, arrival: float) -> Step:
    """A child of the span that the event tells of. The same event gets the same id, so it counts once."""
    span_id = xxh3_64_hexdigest(event.span_id + identity.encode())
    ids, time = (event.trace_id.hex(), span_id, event.span_id.hex() or span_id), event.nanoseconds / 1e9 or arrival
    return Step(*ids, event.agent, "other", "messages", time, time, arrival, LOG_SOURCE)
