"""Keeps a step that a reader's bug has spoiled from taking the others of its batch with it."""

import msgspec

from spanwatch.protocol.step import Step
from spanwatch.streams.host import Host

UNSTORABLE = (TypeError, OverflowError, UnicodeError)  # what encoding such a step raises
STEP_BYTES = 512 * 1024  # far beyond what a reader should keep, and within a Kafka record


def storable(host: Host, source: str, steps: list[Step]) -> list[Step]:
    """Sets the others aside. It is slow, and meant for a batch that has failed as a whole."""
    kept = []
    for step in steps:
        try:
            if len(msgspec.msgpack.encode(step)) > STEP_BYTES:
                raise OverflowError
            kept.append(step)
        except UNSTORABLE as error:
            reason = f"a fault in spanwatch itself: the span's step cannot be stored ({type(error).__name__})"
            host.set_aside(source, f"trace {step.trace_id}, span {step.span_id}", reason)
    return kept
