"""What the fuzzer calls: each parser of ours, with what must hold of its result."""

import gzip
import io
import json
import math
from contextlib import suppress
from functools import cache

from msgspec import msgpack

from spanwatch.content.values import parse
from spanwatch.intake.files.formats import UnknownFormat, read_stream
from spanwatch.intake.otlp import Intake, Undecodable
from spanwatch.prices import Prices
from spanwatch.protocol.step import Step
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.messages.dialogue import MAX_CALLS, read_dialogue
from spanwatch.spans.vocabulary import Vocabulary
from tests.spans.otlp import CHAT, EXPECTED, TOOL, as_json, capture, request, span

INTAKE, PRICES = Intake(), Prices()
KEYS = sorted(Vocabulary(Mapping()).known)
SCOPES = ["tests", "openinference", "strands", "gcp.vertex.agent", "agent_framework", "com.anthropic.claude_code"]
BASES = [{}, CHAT | {"gen_ai.usage.input_tokens": 1}, TOOL, TOOL | {"spanwatch.version": 1}]
MESSAGE_KEYS = ("gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.system_instructions")
_decode_steps = msgpack.Decoder(list[Step]).decode


def check(steps: list[Step]) -> None:
    assert _decode_steps(msgpack.encode(steps)) == steps
    for step in steps:
        assert (len(step.trace_id), len(step.span_id)) == (32, 16)
        assert 0 < len(step.name) <= 200
        assert step.name.isprintable()
        assert 0 <= step.start <= step.end < math.inf
        assert step.cached_input_tokens + step.cache_write_tokens <= (step.input_tokens or 0)
        assert not (step.failed and step.empty)
        if step.dialogue:
            assert len(step.dialogue.exchanges) <= MAX_CALLS
            assert all(0 < len(one.tool) <= 200 and one.tool.isprintable() for one in step.dialogue.exchanges)
        assert 0 <= (PRICES.cost(step) or 0) < math.inf


def protobuf(data: bytes) -> None:
    with suppress(Undecodable):
        check(INTAKE.protobuf(data, None).steps)


def otlp_json(data: bytes) -> None:
    with suppress(Undecodable):
        check(INTAKE.json(data, None).steps)


def files(data: bytes) -> None:
    with suppress(UnknownFormat):
        for decoded in read_stream(io.BytesIO(data), INTAKE):
            check(decoded.steps)


def values(data: bytes) -> None:
    """Any text under the attributes that we read: this reaches the wrappers, counts and content."""
    head, *parts = data.split(b"\0")
    base, scope = head.ljust(2)[:2]
    attributes = {KEYS[int.from_bytes(part[:2]) % len(KEYS)]: part[2:].decode(errors="replace") for part in parts}
    one = span(head[2:].decode(errors="replace"), BASES[base % len(BASES)] | attributes)
    (step,) = INTAKE.protobuf(request(one, scope=SCOPES[scope % len(SCOPES)]).SerializeToString(), None).steps
    check([step])


def messages(data: bytes) -> None:
    """Any JSON as a prompt and as an output, on a span and already parsed."""
    text = data.decode(errors="replace")
    one = span("chat", CHAT | dict.fromkeys(MESSAGE_KEYS, text))
    (step,) = INTAKE.protobuf(request(one).SerializeToString(), None).steps
    check([step])
    step.dialogue = read_dialogue(parse(text), parse(text))
    check([step])


TARGETS = {"messages": messages, "protobuf": protobuf, "json": otlp_json, "files": files, "values": values}


@cache
def seeds(target: str) -> list[bytes]:
    """One small real span of each name in each capture."""
    spans = {
        (stack, one.name.partition(" ")[0], one.status.code): (group.scope.name, one)
        for stack in EXPECTED
        for block in capture(stack).resource_spans
        for group in block.scope_spans
        for one in group.spans
        if one.ByteSize() < 3000
    }.values()
    if target == "messages":
        texts = (pair.value.string_value for _, one in spans for pair in one.attributes)
        return [text.encode() for text in texts if '"role"' in text]
    if target == "values":
        return [bytes([0, n]).replace(b"\0", b"\4") + _packed(one) for n, (_, one) in enumerate(spans)]
    messages = [request(one, scope=scope) for scope, one in spans]
    wire = [message.SerializeToString() for message in messages]
    text = [json.dumps(as_json(message)).encode() for message in messages]
    jaeger = b'{"data":[{"spans":[{"traceID":"1","spanID":"2","operationName":"x","startTime":1,"tags":[]}]}]}'
    others = [gzip.compress(text[0], mtime=0), len(wire[0]).to_bytes(4) + wire[0], b"\n".join(text[:3]), jaeger]
    return {"protobuf": wire, "json": text, "files": wire[:9] + text[:9] + others}[target]


def _packed(one) -> bytes:
    known = [(KEYS.index(pair.key), pair.value.string_value) for pair in one.attributes if pair.key in KEYS]
    # The index is raised by whole rounds of KEYS until neither of its bytes is the separator.
    indexes = (next(n for n in range(index, 2**16, len(KEYS)) if all(n.to_bytes(2))) for index, _ in known)
    parts = (index.to_bytes(2) + text.encode() for index, (_, text) in zip(indexes, known, strict=True))
    return b"\0".join([one.name.encode(), *parts])
