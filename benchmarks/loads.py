"""The spans that the benchmarks send. All are seeded, and no two runs share ids."""

import base64
import gzip
import itertools
import json
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest as Request
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, Span

CAPTURES = Path(__file__).parents[1] / "tests" / "data" / "captures"
SECOND = 10**9
REQUEST_BYTES = 8 << 20
TOOLS = ["search_orders", "get_order", "get_customer", "check_stock", "read_policy", "quote_refund", "send_reply"]
MODELS = [("openai", "gpt-4o"), ("openai", "gpt-4o-mini"), ("anthropic", "claude-sonnet-4-5")]
WORDS = ["order", "parcel", "refund", "invoice", "stock", "delay", "address", "carrier", "returned", "paid", "item"]
CHINESE = ["订单", "包裹", "退款", "发票", "库存", "延迟", "地址", "快递", "已退回", "已支付", "商品", "。"]

# A span, with a ResourceSpans that holds only its resource and its scope.
Sourced = tuple[ResourceSpans, Span]


@dataclass(frozen=True)
class Load:
    name: str
    # Called with a seed. Another seed gives other runs of the same shape, which serve to warm up.
    spans: Callable[[int], Iterator[Sourced]]

    def requests(
        self, size: int, seed: int = 1, limit: int | None = None, room: int = REQUEST_BYTES
    ) -> Iterator[Request]:
        """The first `limit` spans, `size` a request, or as many as fit in `room` bytes."""
        request, groups, count, used = Request(), {}, 0, 0
        for source, span in itertools.islice(self.spans(seed), limit):
            weight = span.ByteSize()
            if count == size or (count and used + weight > room):
                yield request
                request, groups, count, used = Request(), {}, 0, 0
            if id(source) not in groups:
                request.resource_spans.append(source)
                groups[id(source)] = request.resource_spans[-1].scope_spans[0].spans
            groups[id(source)].append(span)
            count, used = count + 1, used + weight
        if count:
            yield request


def spans_in(request: Request) -> Iterator[Span]:
    return (span for resource in request.resource_spans for scope in resource.scope_spans for span in scope.spans)


def generated(
    name: str,
    spans: int,
    steps: int = 10,
    open_runs: int = 10,
    result: int | None = 100,
    chinese: bool = False,
    prompt: int = 0,
) -> Load:
    """Healthy runs of `steps` spans with 8 attributes each: model and tool calls in turn, and the root last.

    `open_runs` of them go on side by side. `result` is a tool result's size in characters; None sends no content.
    With `prompt`, each model call has its messages: instructions of that many characters, and the turns so far.
    """

    def make(seed: int) -> Iterator[Sourced]:
        rng = random.Random(f"{name}/{seed}")
        agents = [_source(f"agent-{number}") for number in range(5)]
        length = 40_000 + (result or 0) + prompt
        text = "".join(rng.choices(CHINESE, k=length)) if chinese else " ".join(rng.choices(WORDS, k=length // 4))
        waves = max(1, spans // (steps * open_runs))
        now = time.time_ns() - waves * steps * SECOND
        for _ in range(waves):
            runs = [(rng.randbytes(16), rng.randbytes(8), rng.randrange(len(agents))) for _ in range(open_runs)]
            histories = [
                [_message("user", type="text", content=text[slot : slot + prompt])] for slot in range(open_runs)
            ]
            for step in range(steps):
                for slot, (trace, root, agent) in enumerate(runs):
                    start = now + slot * SECOND // open_runs
                    span = Span(trace_id=trace, start_time_unix_nano=start, end_time_unix_nano=start + SECOND // 2)
                    if step == steps - 1:
                        span.span_id = root
                        span.start_time_unix_nano -= step * SECOND
                        _describe_root(span, agent)
                    else:
                        span.span_id, span.parent_span_id = rng.randbytes(8), root
                        if step % 2:
                            _describe_tool(span, rng, text, result)
                        else:
                            _describe_model(span, rng, agent, step)
                        if prompt:
                            _add_messages(span, histories[slot])
                    _set(span, {"gen_ai.conversation.id": f"conversation-{root.hex()}"})
                    yield agents[agent], span
                now += SECOND

    return Load(name, make)


def recorded(name: str, paths: Iterable[Path], spans: int | None = None) -> Load:
    """The traces in these files, with new ids and times: repeated until there are `spans`, else once."""
    paths = list(paths)

    def traces() -> Iterator[list[Sourced]]:
        for path in paths:
            yield from _traces_of(path)

    def make(seed: int) -> Iterator[Sourced]:
        rng = random.Random(f"{name}/{seed}")
        now, count = time.time_ns() - 86_400 * SECOND, 0
        for trace in itertools.cycle(traces()) if spans else traces():
            trace_id, shift = rng.randbytes(16), now - min(span.start_time_unix_nano for _, span in trace)
            for source, original in trace:
                span = Span()
                span.CopyFrom(original)
                span.trace_id = trace_id
                span.start_time_unix_nano += shift
                span.end_time_unix_nano += shift
                now = max(now, span.end_time_unix_nano)
                yield source, span
            count += len(trace)
            if spans and count >= spans:
                return

    return Load(name, make)


def captures(spans: int, folder: Path = CAPTURES) -> Load:
    """Real frameworks' spans: healthy runs, loops, errors and the rest."""
    paths = sorted([*folder.rglob("*.pb"), *folder.rglob("*.pb.gz")])
    if not paths:
        raise SystemExit(f"no .pb or .pb.gz file under {folder}")
    return recorded("captures", paths, spans)


def held_out(spans: int) -> Load:
    """A mix that nothing was tuned on: 40 agents, 300 tools, uneven runs, failures, repeats and HTTP spans."""

    def make(seed: int) -> Iterator[Sourced]:
        rng = random.Random(f"held out/{seed}")
        agents = [_source(f"team-{number}") for number in range(40)]
        text = " ".join(rng.choices(WORDS, k=20_000))
        now = time.time_ns() - spans * SECOND // 100
        runs: dict[int, tuple[bytes, bytes, int, int]] = {}
        for count in range(spans):
            slot, now = rng.randrange(min(300, 1 + spans // 100)), now + SECOND // 100
            if slot not in runs:
                runs[slot] = rng.randbytes(16), rng.randbytes(8), rng.randrange(len(agents)), now
            trace, root, agent, start = runs[slot]
            span = Span(trace_id=trace, span_id=rng.randbytes(8), parent_span_id=root, end_time_unix_nano=now + SECOND)
            span.start_time_unix_nano, chance = now, rng.random()
            if chance < 0.04:
                span.span_id, span.parent_span_id, span.start_time_unix_nano = root, b"", start
                _describe_root(span, agent)
                del runs[slot]
            elif chance < 0.2:
                span.name = "GET"
                _set(span, {"http.request.method": "GET", "url.path": f"/{count}", "http.response.status_code": 200})
            elif chance < 0.6:
                _describe_model(span, rng, agent, rng.randrange(40))
            else:
                # A generator seeded by the run repeats that run's call.
                dice = random.Random(trace) if chance > 0.95 else rng
                _describe_tool(span, dice, text, int(dice.lognormvariate(6, 1)), f"tool_{dice.randrange(300)}")
                span.status.code = 2 if dice.random() < 0.05 else 0
            _set(span, {"user.id": f"user-{trace[0]}", "session.id": trace[:2].hex()})
            yield agents[agent], span

    return Load("held out", make)


def ordinary_traffic(spans: int) -> Load:
    """A web service's requests, each with a tenant and one query. None of them is an agent's run."""

    def make(seed: int) -> Iterator[Sourced]:
        rng, service = random.Random(f"traffic/{seed}"), _source("shop")
        now = time.time_ns() - spans * SECOND // 100
        for count in range(spans // 2):
            now, trace = now + SECOND // 50, rng.randbytes(16)
            times = {"start_time_unix_nano": now, "end_time_unix_nano": now + SECOND // 100}
            root = Span(trace_id=trace, span_id=rng.randbytes(8), name="GET /orders", **times)
            query = Span(trace_id=trace, span_id=rng.randbytes(8), parent_span_id=root.span_id, name="SELECT", **times)
            _set(root, {"http.request.method": "GET", "url.path": f"/orders/{count}", "tenant.id": f"t{trace[0]}"})
            _set(query, {"db.system.name": "postgresql", "db.query.text": "SELECT * FROM orders WHERE id = $1"})
            yield from ((service, query), (service, root))

    return Load("ordinary HTTP traffic", make)


def unusual(spans: int) -> list[Load]:
    """Shapes of traffic that the lean load says nothing about."""
    return [
        generated("Chinese results", spans, result=300, chinese=True),
        generated("prompts of 30 kB", spans // 10, steps=20, result=1000, prompt=25_000),
        generated("one span a run", spans, steps=1),
        generated("runs of 1,000 turns", spans, steps=2001, open_runs=2),
        ordinary_traffic(spans),
    ]


def as_json(request: Request) -> bytes:
    message = json_format.MessageToDict(request, use_integers_for_enums=True)
    return json.dumps(_with_ids(message, lambda text: base64.b64decode(text).hex()), separators=(",", ":")).encode()


def _from_json(line: bytes) -> Request:
    message = _with_ids(json.loads(line), lambda text: base64.b64encode(bytes.fromhex(text)).decode())
    return json_format.ParseDict(message, Request(), ignore_unknown_fields=True)


def _with_ids(message: dict[str, Any], convert: Callable[[str], str]) -> dict[str, Any]:
    """OTLP/JSON has ids in hex, where protobuf's own JSON has base64."""
    for resource in message["resourceSpans"]:
        for scope in resource["scopeSpans"]:
            for span in scope["spans"]:
                span.update({key: convert(span[key]) for key in ("traceId", "spanId", "parentSpanId") if key in span})
    return message


def _traces_of(path: Path) -> list[list[Sourced]]:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    requests = [Request.FromString(data)] if ".pb" in path.suffixes else map(_from_json, data.splitlines())
    sources: dict[bytes, ResourceSpans] = {}
    traces: dict[bytes, list[Sourced]] = {}
    for request in requests:
        for resource in request.resource_spans:
            for scope in resource.scope_spans:
                source = ResourceSpans(resource=resource.resource, scope_spans=[{"scope": scope.scope}])
                source = sources.setdefault(source.SerializeToString(), source)
                for span in scope.spans:
                    traces.setdefault(span.trace_id, []).append((source, span))
    return [sorted(trace, key=lambda sourced: sourced[1].end_time_unix_nano) for trace in traces.values()]


def _source(service: str) -> ResourceSpans:
    resource = {"attributes": [{"key": "service.name", "value": {"string_value": service}}]}
    return ResourceSpans(resource=resource, scope_spans=[{"scope": {"name": "benchmark"}}])


def _set(span: Span, attributes: dict[str, str | int | list[str]]) -> None:
    for key, value in attributes.items():
        target: AnyValue = span.attributes.add(key=key).value
        if isinstance(value, str):
            target.string_value = value
        elif isinstance(value, int):
            target.int_value = value
        else:
            target.array_value.values.extend(AnyValue(string_value=item) for item in value)


def _describe_root(span: Span, agent: int) -> None:
    provider, model = MODELS[agent % len(MODELS)]
    span.name = f"invoke_agent agent-{agent}"
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": f"agent-{agent}",
        "gen_ai.agent.id": f"id-{agent}",
        "gen_ai.agent.description": "Answers questions about orders",
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
        "gen_ai.output.type": "text",
    }
    _set(span, attributes)


def _describe_model(span: Span, rng: random.Random, agent: int, step: int) -> None:
    provider, model = MODELS[agent % len(MODELS)]
    span.name = f"chat {model}"
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
        "gen_ai.response.id": f"response-{span.span_id.hex()}",
        "gen_ai.response.finish_reasons": ["tool_calls"],
        "gen_ai.usage.input_tokens": 1000 + 150 * (step % 100) + rng.randrange(100),
        "gen_ai.usage.output_tokens": 20 + rng.randrange(100),
    }
    _set(span, attributes)


def _message(role: str, **part: object) -> dict[str, object]:
    return {"role": role, "parts": [part]}


def _add_messages(span: Span, history: list[dict[str, object]]) -> None:
    """A tool's span adds its call to the history, and a model's span sends all of that."""
    own = {pair.key.removeprefix("gen_ai.tool."): pair.value.string_value for pair in span.attributes}
    if "name" in own:
        call = {"id": own["call.id"], "name": own["name"], "arguments": json.loads(own["call.arguments"])}
        history.append(_message("assistant", type="tool_call", **call))
        history.append(_message("tool", type="tool_call_response", id=call["id"], response=own["call.result"]))
    else:
        reply = [_message("assistant", type="text", content=f"I will look that up, step {len(history)}.")]
        prompt = json.dumps(history)
        _set(span, {"gen_ai.input.messages": prompt, "gen_ai.output.messages": json.dumps(reply)})
        [tokens] = (pair.value for pair in span.attributes if pair.key == "gen_ai.usage.input_tokens")
        tokens.int_value = len(prompt) // 4


def _describe_tool(span: Span, rng: random.Random, text: str, result: int | None, name: str = "") -> None:
    name = name or rng.choice(TOOLS)
    span.name = f"execute_tool {name}"
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": f"call-{span.span_id.hex()}",
        "gen_ai.tool.description": "Looks something up in the shop",
    }
    if result is None:
        attributes |= {"server.address": "shop", "gen_ai.agent.id": "id"}
    else:
        order, start = rng.randrange(10**6), rng.randrange(40_000)
        attributes["gen_ai.tool.call.arguments"] = f'{{"order": {order}, "topic": "{rng.choice(WORDS)}"}}'
        attributes["gen_ai.tool.call.result"] = (
            f'{{"order": {order}, "text": "{text[start : start + max(0, result - 29)]}"}}'
        )
    _set(span, attributes)
