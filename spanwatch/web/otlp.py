"""OTLP over HTTP."""

from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc import code_pb2, status_pb2

from spanwatch.streams.host import Overloaded, Unavailable
from spanwatch.streams.intake import Undecodable
from spanwatch.web.receiver import Receiver

RECEIVER = web.AppKey("receiver", Receiver)
JSON = "application/json"
PROTOBUF = "application/x-protobuf"
RETRY = {"Retry-After": "1"}

routes = web.RouteTableDef()


@routes.post("/v1/traces")
async def post_traces(request: web.Request) -> web.Response:
    """OTLP spans, as protobuf or JSON. 200 means that they will survive a crash."""
    receiver = request.app[RECEIVER]
    limit, peer = receiver.host.settings.limits.request_bytes, request.remote or ""
    if request.content_type not in (JSON, PROTOBUF, "application/protobuf"):
        return _refusal(request, 415, f"Content-Type must be {PROTOBUF} or {JSON}")
    # A compressed body, or one of unknown length, may turn out to be of any size.
    size = request.content_length or 0
    try:
        if size > limit:
            raise web.HTTPRequestEntityTooLarge(limit, size)
        with receiver.holding(min(limit, size * 10 if "Content-Encoding" in request.headers else size) or limit // 16):
            body = await request.clone(client_max_size=limit).read()
            answer = await receiver.receive("http", peer, body, request.content_type == JSON)
    except web.HTTPRequestEntityTooLarge:
        receiver.host.context.limits_hit["request_bytes"] += 1
        return _refusal(
            request, 413, f"the request is over {limit:,} bytes (limits.request_bytes): send smaller batches"
        )
    except (web.RequestPayloadError, HttpProcessingError):
        request.content.feed_eof()  # or aiohttp tries to read the rest, and logs a traceback
        reason = "the body is cut short, or is not compressed as its Content-Encoding says"
        receiver.host.set_aside("http", peer, reason)
        return _refusal(request, 400, reason)
    except Undecodable as error:
        return _refusal(request, 400, str(error))
    except Unavailable as error:
        return _refusal(request, 429 if isinstance(error, Overloaded) else 503, str(error))
    return _reply(request, 200, answer)


def _refusal(request: web.Request, status: int, reason: str) -> web.Response:
    retry = status in (429, 503)
    code = code_pb2.UNAVAILABLE if retry else code_pb2.INVALID_ARGUMENT
    response = _reply(request, status, status_pb2.Status(code=code, message=reason))
    if retry:
        response.headers.update(RETRY)
    elif not request.content.at_eof():
        response.force_close()
    return response


def _reply(request: web.Request, status: int, message: Message) -> web.Response:
    if "protobuf" in request.content_type:
        return web.Response(status=status, body=message.SerializeToString(), content_type=PROTOBUF)
    return web.Response(status=status, body=MessageToJson(message, indent=None).encode(), content_type=JSON)
