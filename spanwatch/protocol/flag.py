"""The server's word that a run has drawn a finding, and that whoever holds its content should send it."""

from msgspec import Struct

EVENT = b"flag"  # its name on the event stream, where it is sent only to those who ask with `flags=1`
VERSION = "1"
# Says for how many seconds after a run's root span a flag may still come, from the findings at its close.
SETTLE_HEADER = "Spanwatch-Settle"
KAFKA_SETTLE_SECONDS = 10.0  # a topic has no header: this fits the default `runs.grace_seconds`


class Flag(Struct, frozen=True, omit_defaults=True):
    trace_id: str
    run_id: str | None  # None means every run of the trace, and "" the spans of the trace that are in no block
    agent: str
    # The key of the placeholders. It makes them equal in all processes, and is never stored with a recording, so
    # those who read one cannot test a guess against a placeholder.
    salt: str
    expires: float
    session: str = ""  # a digest. The runs of a session share their salt, so that they read as one conversation

    @property
    def key(self) -> tuple[str, str | None]:
        return self.trace_id, self.run_id
