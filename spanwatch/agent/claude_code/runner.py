"""Runs an errand: if the run is flagged, it reads the run from Claude Code's transcripts, masks it and sends it."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec

from spanwatch.agent.claude_code.recording import Errand
from spanwatch.agent.claude_code.server import ServerClient
from spanwatch.agent.claude_code.transcript import PATIENCE
from spanwatch.agent.transport.base import Unavailable
from spanwatch.protocol.flag import Flag

T = TypeVar("T")

TRIES, RETRY_SECONDS = 10, 3.0
POLL_SECONDS = 5.0  # well within the timeout of a request


def run() -> None:
    errand, server = msgspec.json.decode(sys.stdin.buffer.read(), type=Errand), ServerClient()
    time.sleep(PATIENCE if errand.ended else 0)  # for the transcript's last lines
    if flag := _insist(lambda: _await_flag(server, errand.trace_id)):
        from spanwatch.agent.claude_code.content import masked_pieces  # a healthy run has no use for it

        for piece in masked_pieces(errand, flag):
            _insist(partial(server.send_recording, piece))


def _await_flag(server: ServerClient, trace_id: str) -> Flag | None:
    flag, settle_seconds = server.flag(trace_id)
    deadline = time.monotonic() + settle_seconds
    while flag is None and (left := deadline - time.monotonic()) > 0:
        flag, _ = server.flag(trace_id, min(left, POLL_SECONDS))
    return flag


def _insist(work: Callable[[], T]) -> T:
    for _ in range(TRIES - 1):
        try:
            return work()
        except (OSError, Unavailable):
            time.sleep(RETRY_SECONDS)
    return work()


if __name__ == "__main__":
    run()
