"""The messages on an agent's stream (docs/guides/connect/protocol.md). Spans go up beside them, as binary OTLP."""

import re

from msgspec import Raw, Struct

PATH = "/v1/stream"
PROTOCOL = "spanwatch.v1"  # the WebSocket's subprotocol, which is its version
EVERY_RUN = "*"  # what a gateway holds, since any run may pass through it
MOST_SIGNALS = 200_000  # in force at once. A gateway remembers as many as the server does
HEARTBEAT_SECONDS = 5.0
LARGEST_MESSAGE = 2**20  # from an agent
MOST_HELD = 100_000  # ids on one stream

is_id = re.compile("[0-9a-f]{16}|[0-9a-f]{32}").fullmatch


class AgentMessage(Struct, omit_defaults=True):
    hold: list[str] = []  # the ids of runs and traces whose signals and flags are wanted
    release: list[str] = []  # the ids that are no longer held; holds are not counted
    receipts: list[Raw] = []  # each as the body of POST /v1/receipts
    ack: bool = False  # acknowledge this message, and so all before it, as soon as that can be done


class ServerMessage(Struct, omit_defaults=True):
    signals: list[Raw] = []  # each as GET /v1/signals/{trace_id} gives it
    flags: list[Raw] = []  # for what is held, if the address has `flags=1`
    refusals: Raw = Raw()  # ids and their entries
    ack: int | None = None  # so many of the agent's messages on this connection will survive a crash
