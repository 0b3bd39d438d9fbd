"""The hook's few requests to spanwatch. Spans go as OTLP/JSON, since protobuf takes longer to load than a hook runs."""

from collections.abc import Mapping
from functools import partial
from http.client import HTTPException, HTTPMessage

import msgspec

from spanwatch.agent.claude_code.outbox import Outbox
from spanwatch.agent.claude_code.session import cache, digest
from spanwatch.agent.route import plan_route
from spanwatch.agent.transport.base import Rejected, Unavailable
from spanwatch.agent.transport.http import HttpTransport
from spanwatch.agent.transport.refusals import Refusal, ask
from spanwatch.agent.transport.signals import Signal
from spanwatch.content.values import number
from spanwatch.protocol.flag import SETTLE_HEADER, Flag
from spanwatch.protocol.step import Feature, Step

SCOPE = "spanwatch.claude_code"
_VALUE_KEYS = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}


class ServerClient:
    def __init__(self) -> None:
        route = plan_route()
        if route.address.startswith("kafka://"):
            raise ValueError("the hook needs spanwatch's http:// or https:// address in SPANWATCH_URL")
        transport = route.spans()
        assert isinstance(transport, HttpTransport)
        self.address, self._transport = route.address, transport
        self._outbox = Outbox(cache() / "outbox" / digest(route.address))

    def keep(self, steps: list[Step]) -> None:
        """Until the next `send`."""
        if steps:
            scope = {"scope": {"name": SCOPE}, "spans": [_span(step) for step in steps]}
            resource = {"attributes": _pairs({"service.name": steps[0].agent})}
            self._outbox.add(msgspec.json.encode({"resource": resource, "scopeSpans": [scope]}))

    def send(self) -> None:
        self._outbox.empty_into(self._post)

    def _post(self, resources: list[bytes]) -> None:
        try:
            self._request("POST", "/v1/traces", b'{"resourceSpans":[%s]}' % b",".join(resources))
        except Unavailable as error:
            if not isinstance(error.__context__, Rejected):
                raise
            for resource in resources if len(resources) > 1 else ():  # what would be refused again is lost alone
                self._post([resource])

    def signal(self, trace_id: str) -> Signal | None:
        answer = self._request("GET", f"/v1/signals/{trace_id}")
        return msgspec.json.decode(answer, type=Signal) if answer else None

    def refusal(self, agent: str, dimensions: Mapping[str, str], trace_id: str) -> Refusal | None:
        return ask(partial(self._request, "GET"), agent, dimensions, trace_id)

    def acknowledge(self, signal: Signal) -> None:
        self._request("POST", "/v1/receipts", signal.receipt())

    def flag(self, trace_id: str, wait: float = 0.0) -> tuple[Flag | None, float]:
        """The run's flag; or else None, and for how many seconds after the run's end one may still come."""
        answer, headers = self._exchange("GET", f"/v1/flags/{trace_id}?wait={wait:.2f}")
        return msgspec.json.decode(answer, type=Flag) if answer else None, number(headers[SETTLE_HEADER]) or 0.0

    def send_recording(self, part: bytes) -> None:
        self._request("POST", "/v1/recordings", part)

    def _request(self, method: str, path: str, body: bytes | None = None) -> bytes:
        return self._exchange(method, path, body)[0]

    def _exchange(self, method: str, path: str, body: bytes | None = None) -> tuple[bytes, HTTPMessage]:
        try:
            return self._transport.exchange(method, path, body, "application/json" if body else "")
        except (Rejected, HTTPException) as error:
            raise Unavailable(str(error)) from None


def _span(step: Step) -> dict[str, object]:
    from spanwatch.spans.privacy import step_attributes  # the hook before a tool call sends nothing, and starts sooner

    return {
        "traceId": step.trace_id,
        "spanId": step.span_id,
        "parentSpanId": step.parent_id,
        "name": step.name,
        "startTimeUnixNano": str(int(step.start * 1e9)),
        "endTimeUnixNano": str(int(step.end * 1e9)),
        "attributes": _pairs(step_attributes(step)),
    }


def _pairs(attributes: Mapping[str, Feature]) -> list[dict[str, object]]:
    return [{"key": key, "value": {_VALUE_KEYS[type(value)]: value}} for key, value in attributes.items()]
