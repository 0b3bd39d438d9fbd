"""OTLP over HTTP."""

import asyncio
import zlib
from collections.abc import Callable
from functools import partial
from gzip import BadGzipFile, GzipFile
from io import BytesIO
from typing import Any

from aiohttp import web
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc import code_pb2, status_pb2

from spanwatch.intake.otlp import Undecodable
from spanwatch.streams.host import Unavailable
from spanwatch.web.agents.receiver import RECEIVER, Receive, Receiver
from spanwatch.web.routes import Route

JSON = "application/json"
PROTOBUF = "application/x-protobuf"
QUICK_BYTES = 2**20  # more are decompressed on another thread


def _inflate(data: bytes, most: int) -> bytes:
    """Unlike gzip, zlib says nothing of a stream that is cut short."""
    stream = zlib.decompressobj()
    body = stream.decompress(data, most)
    if data and len(body) < most and not stream.eof:
        raise EOFError
    return body


# Each gives at most so many bytes. Left to aiohttp, a bomb goes on inflating after it has been refused.
_DECOMPRESS: dict[str, Callable[[bytes, int], bytes]] = {
    "identity": lambda data, most: data,
    "gzip": lambda data, most: GzipFile(fileobj=BytesIO(data)).read(most),
    "deflate": _inflate,
}

_STATUSES = {413: "Too large.", 503: "Try again later."}
_otlp_route = partial(Route, others=_STATUSES, body=dict[str, Any], also_takes=(PROTOBUF,), answer=dict[str, Any])


@_otlp_route("POST /v1/traces")
async def post_traces(request: web.Request) -> web.Response:
    """OTLP spans, as protobuf or JSON. 200 means that they will survive a crash."""
    return await _export(request, request.app[RECEIVER].traces)


@_otlp_route("POST /v1/logs")
async def post_logs(request: web.Request) -> web.Response:
    """OTLP logs, as protobuf or JSON. GenAI evaluations and messages are read, and other records are dropped."""
    return await _export(request, request.app[RECEIVER].logs)


@_otlp_route("POST /v1/metrics")
async def post_metrics(request: web.Request) -> web.Response:
    """OTLP metrics are accepted and dropped, so that an agent can have one endpoint for all that it exports."""
    return await _export(request, request.app[RECEIVER].drop_metrics)


async def _export(request: web.Request, receive: Receive) -> web.Response:
    receiver = request.app[RECEIVER]
    limit, peer = receiver.host.settings.limits.request_bytes, _peer(request)
    decompress = _DECOMPRESS.get(request.headers.get("Content-Encoding", "").lower() or "identity")
    content_type = request.content_type
    if content_type not in (JSON, PROTOBUF, "application/protobuf"):
        return _error(request, 415, f"Content-Type must be {PROTOBUF} or {JSON}")
    if decompress is None:
        return _error(request, 415, "Content-Encoding must be gzip or deflate, or left out")
    try:
        sent = request.content.read_nowait() if request.content.is_eof() else await _read(request, limit, receiver)
        if sent is not None and len(sent) <= limit and len(body := await _inflated(sent, decompress, limit)) <= limit:
            return _reply(request, 200, await receive("http", peer, body, content_type == JSON))
    except (BadGzipFile, EOFError, zlib.error, ConnectionError, web.RequestPayloadError):
        reason = "the body is cut short, or is not compressed as its Content-Encoding says"
        receiver.host.set_aside("http", peer, reason)
        return _error(request, 400, reason)
    except Undecodable as error:
        return _error(request, 400, str(error))
    except Unavailable as error:
        return _error(request, 503, str(error))
    receiver.host.context.limits_hit["request_bytes"] += 1
    return _error(request, 413, f"the request is over {limit:,} bytes (limits.request_bytes): send less at once")


async def _inflated(sent: bytes, decompress: Callable[[bytes, int], bytes], limit: int) -> bytes:
    body = decompress(sent, QUICK_BYTES)
    return body if len(body) < QUICK_BYTES else await asyncio.to_thread(decompress, sent, limit + 1)


def _peer(request: web.Request) -> str:
    peer = request.protocol.peername
    return f"{peer[0]}:{peer[1]}" if peer else ""


async def _read(request: web.Request, limit: int, receiver: Receiver) -> bytes | None:
    """None if it is over the limit."""
    pieces: list[bytes] = []
    size = 0
    with receiver.holding() as hold:
        while max(size, request.content_length or 0) <= limit:
            if not (piece := await request.content.readany()):
                return b"".join(pieces)
            hold(len(piece))
            size += len(piece)
            pieces.append(piece)
    return None


def _error(request: web.Request, status: int, reason: str) -> web.Response:
    code = code_pb2.UNAVAILABLE if status == 503 else code_pb2.INVALID_ARGUMENT
    return _reply(request, status, status_pb2.Status(code=code, message=reason))


def _reply(request: web.Request, status: int, message: Message) -> web.Response:
    if "protobuf" in request.content_type:
        return web.Response(status=status, body=message.SerializeToString(), content_type=PROTOBUF)
    return web.Response(status=status, body=MessageToJson(message, indent=None).encode(), content_type=JSON)
