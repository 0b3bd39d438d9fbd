"""OTLP over gRPC."""

from functools import partial
from typing import Any

import grpc

from spanwatch.common.errors import UserError
from spanwatch.intake.otlp import Undecodable
from spanwatch.streams.host import Unavailable
from spanwatch.web.access import bearer
from spanwatch.web.agents.receiver import Receive, Receiver

_PACKAGE = "opentelemetry.proto.collector"


def listen(receiver: Receiver) -> tuple[grpc.aio.Server, int]:
    """A server that has yet to be started, and its port."""
    host = receiver.host

    async def export(receive: Receive, data: bytes, call: grpc.aio.ServicerContext[bytes, bytes]) -> bytes:
        if (tokens := host.settings.server.tokens).holders:
            metadata: dict[str, Any] = dict(call.invocation_metadata() or ())
            holder = bearer(metadata.get("authorization", ""), tokens)
            if not (holder and holder.may("agent")):
                code = grpc.StatusCode.PERMISSION_DENIED if holder else grpc.StatusCode.UNAUTHENTICATED
                await call.abort(code, "send an agent's token as `authorization: Bearer TOKEN`")
        try:
            return (await receive("grpc", call.peer(), data, False)).SerializeToString()
        except Undecodable as error:
            await call.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except Unavailable as error:
            await call.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    def service(name: str, receive: Receive) -> grpc.GenericRpcHandler:
        methods: dict[str, Any] = {"Export": grpc.unary_unary_rpc_method_handler(partial(export, receive))}
        return grpc.method_handlers_generic_handler(f"{_PACKAGE}.{name}", methods)

    settings = host.settings.server
    server = grpc.aio.server(
        handlers=[
            service("trace.v1.TraceService", receiver.traces),
            service("logs.v1.LogsService", receiver.logs),
            service("metrics.v1.MetricsService", receiver.drop_metrics),
        ],
        options=[
            ("grpc.so_reuseport", 0),  # else it shares a busy port in silence, and half of the spans go elsewhere
            ("grpc.max_receive_message_length", host.settings.limits.request_bytes),
            ("grpc.enable_channelz", 0),
        ],
    )
    try:
        if settings.tls_cert and settings.tls_key:
            credentials = grpc.ssl_server_credentials([(settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())])
            return server, server.add_secure_port(settings.grpc, credentials)
        return server, server.add_insecure_port(settings.grpc)
    except RuntimeError:
        raise UserError(
            f"cannot listen on {settings.grpc} for gRPC: is it in use? Choose another with --grpc"
        ) from None
