"""The hook's few requests to spanwatch.

Spans wait on disk until the server has them, so that a later hook of any session can send what an outage held up.
Hooks work side by side. Two may send the same file, and the server counts its spans once.
"""

import os
import time
from pathlib import Path

import msgspec

from spanwatch.agent.claude_code.session import cache, digest, write_whole
from spanwatch.agent.transport.base import Rejected
from spanwatch.agent.transport.http import HttpClient, server_url
from spanwatch.agent.transport.signals import Signal
from spanwatch.content.values import number
from spanwatch.protocol.flag import SETTLE_HEADER, Flag
from spanwatch.protocol.otlp import OtlpSpan, as_json
from spanwatch.protocol.step import Step

MOST_FILES = 10_000  # one for each turn
FILES_AT_ONCE = 200


class ServerClient(HttpClient):
    def __init__(self) -> None:
        self.address = server_url()
        if self.address.startswith("kafka://"):
            raise ValueError("the hook needs spanwatch's http:// or https:// address in SPANWATCH_URL")
        super().__init__(self.address)
        self._outbox = cache("outbox", digest(self.address))

    def keep(self, steps: list[Step]) -> None:
        """Until the next `send_spans`."""
        from spanwatch.spans.privacy import step_attributes  # the hook before a tool call starts sooner without it

        spans = [OtlpSpan.of(step, step_attributes(step)) for step in steps]
        [resource] = as_json({"service.name": steps[0].agent}, spans)["resourceSpans"]
        write_whole(self._outbox / f"{time.time_ns()}-{os.getpid()}.json", resource)
        for path in self._waiting()[:-MOST_FILES]:
            path.unlink(missing_ok=True)

    def send_spans(self) -> None:
        waiting = self._waiting()
        for at in range(0, len(waiting), FILES_AT_ONCE):
            self._post(waiting[at : at + FILES_AT_ONCE])

    def _waiting(self) -> list[Path]:
        return sorted(self._outbox.glob("*.json"), key=str)

    def _post(self, paths: list[Path]) -> None:
        try:
            self.request("/v1/traces", b'{"resourceSpans":[%s]}' % b",".join(path.read_bytes() for path in paths))
        except (Rejected, FileNotFoundError):  # a damaged file is lost alone, and another hook may have sent one
            for path in paths if len(paths) > 1 else ():
                self._post([path])
        for path in paths:
            path.unlink(missing_ok=True)

    def signal(self, trace_id: str) -> Signal | None:
        answer, _ = self.request(f"/v1/signals/{trace_id}")
        return msgspec.json.decode(answer, type=Signal) if answer else None

    def flag(self, trace_id: str, wait: float = 0.0) -> tuple[Flag | None, float]:
        """The run's flag; or else None, and for how many seconds after the run's end one may still come."""
        answer, headers = self.request(f"/v1/flags/{trace_id}?wait={wait:.2f}")
        return msgspec.json.decode(answer, type=Flag) if answer else None, number(headers[SETTLE_HEADER]) or 0.0
