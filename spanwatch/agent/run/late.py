"""Notices calls that come after their block has ended, as those of a stream that is read outside it do."""

import logging
import time

from opentelemetry.sdk.trace import ReadableSpan

from spanwatch.agent.transport.kinds import Kinds

log = logging.getLogger("spanwatch")

# Such a call seldom carries any sign of its run, so the first spans outside any run after a block are looked at.
WATCHED_SECONDS = 5.0
WATCHED_SPANS = 20


class LateCalls:
    def __init__(self) -> None:
        self._warned = False
        self._until = 0.0
        self._spans_left = 0

    def block_ended(self) -> None:
        self._until = time.monotonic() + WATCHED_SECONDS
        self._spans_left = WATCHED_SPANS

    def suspected(self) -> bool:
        """Whether a span that starts outside any run is worth a check."""
        self._spans_left -= 1
        return self._spans_left >= 0 and time.monotonic() < self._until

    def check(self, span: ReadableSpan, kinds: Kinds) -> None:
        if not self._warned and (kind := kinds.of(span)) in ("model", "tool"):
            self._warned = True
            log.warning(
                "the %s call %r started after a watch.run() block had ended, so spanwatch cannot stop it. If it is part"
                " of a stream, decorate the generator with @watch.run(), or add WatchMiddleware. This is said once.",
                kind,
                span.name,
            )
