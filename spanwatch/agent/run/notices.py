"""How the client of a web application is told that its request's run was killed."""

import json
from collections.abc import Iterable

from spanwatch.agent.transport.signals import RunKilled

# Clients retry a 408, a 409, a 429 or a 5xx, which would start the run again, and take 401 and 403 for a bad login.
KILLED_STATUS = 400

Headers = Iterable[tuple[bytes, bytes]]


def error_body(stop: RunKilled) -> bytes:
    """In the shape of OpenAI's errors, which many clients already show."""
    return json.dumps({"error": {"type": "run_killed", "message": stop.message}}).encode()


def closing_notice(stop: RunKilled, headers: Headers, last_chunk: object) -> bytes | None:
    """The last bytes of a response that has begun. None if it has no place for them, and must be broken off."""
    named = {name.lower(): value.lower() for name, value in headers}
    if b"content-length" in named or b"content-encoding" in named:
        return None
    media_type = named.get(b"content-type", b"text/plain").partition(b";")[0].strip()
    if media_type == b"text/event-stream":
        return _line_breaks(2, last_chunk) + b"event: error\ndata: " + error_body(stop) + b"\n\n"
    if media_type in (b"application/x-ndjson", b"application/jsonl"):
        return _line_breaks(1, last_chunk) + error_body(stop) + b"\n"
    if media_type in (b"text/plain", b"text/markdown"):
        return _line_breaks(2, last_chunk) + stop.message.encode() + b"\n"
    return None


def _line_breaks(wanted: int, last_chunk: object) -> bytes:
    """Those that it takes to end the event, line or paragraph that was being sent."""
    sent = last_chunk.encode() if isinstance(last_chunk, str) else last_chunk
    if not (sent and isinstance(sent, bytes)):
        return b""
    sent = sent.replace(b"\r", b"")
    return b"\n" * (wanted - (len(sent) - len(sent.rstrip(b"\n"))))
