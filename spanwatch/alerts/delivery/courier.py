"""Works through one destination's part of the outbox."""

import asyncio
import contextlib
import logging

from spanwatch.alerts import metrics
from spanwatch.alerts.delivery.outbox import Notification, Outbox
from spanwatch.alerts.destinations.base import Destination, Gone, Refused, Retry, Transport, Undelivered
from spanwatch.alerts.message import Message
from spanwatch.alerts.pace import Bucket
from spanwatch.alerts.text import clean
from spanwatch.common import clock

log = logging.getLogger(__name__)

_BURST = 5
_TIMEOUT_SECONDS = 30


async def attempt(destination: Destination, message: Message, transport: Transport) -> Undelivered | None:
    """Try once, and return what went wrong."""
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            await destination.send(message, transport)
    except Undelivered as error:
        return error
    except Exception as error:
        # Only the type: the text of a stranger's exception may hold a URL or a key.
        return Retry(f"{type(destination).__name__}.send raised {type(error).__name__}")
    return None


class Courier:
    def __init__(self, name: str, destination: Destination, outbox: Outbox, retry_seconds: float) -> None:
        self.name = name
        self.destination = destination
        self.retry_seconds = retry_seconds
        self.wake = asyncio.Event()
        self.gone = ""  # why nothing more is sent, until the settings are reloaded or someone resends
        self.refusing = False  # its last answer was a refusal
        self._outbox = outbox
        self._rate = Bucket(_BURST, destination.per_second)
        self._failures = 0
        self._failed_at = self._rest_until = 0.0
        for outcome in ("delivered", "retried", "failed"):
            metrics.DELIVERIES.labels(name, outcome)

    async def run(self, transport: Transport) -> None:
        while True:
            self.wake.clear()
            now = clock.now()
            if now < self._failed_at:  # the clock has been set back
                self._failed_at = self._rest_until = now
            free = max(self._rest_until, self._rate.ready_at(now))
            turn = free if free > now else self._outbox.next(self.name, now)
            if not isinstance(turn, Notification):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(turn - now, 60)):
                        await self.wake.wait()
            elif self.gone:
                self._outbox.fail(turn, self.gone, now)
            else:
                self._rate.take(now)
                turn.tries += 1
                self._settle(turn, await attempt(self.destination, turn.message, transport), clock.now())
            await asyncio.sleep(0)

    def _settle(self, item: Notification, error: Undelivered | None, now: float) -> None:
        self.refusing = isinstance(error, Refused)
        if error is None:
            if self._failures:
                log.info("Alerts reach %s again.", self.name)
            self._failures = 0
            self._outbox.done(item)
            self._outbox.reached(self.name)
            metrics.DELIVERIES.labels(self.name, "delivered").inc()
            metrics.DELIVERY_SECONDS.labels(self.name).observe(max(now - item.created, 0))
            return
        reason = clean(str(error))
        if isinstance(error, Gone):
            self.gone = f"{reason}: the destination is switched off"
        if isinstance(error, Refused):
            self._outbox.fail(item, reason, now)
            return
        if not self._failures:
            log.warning("Cannot send alerts to %s (%s). They are kept and tried again.", self.name, reason)
        self._failures += 1
        # The whole destination rests too, or a long queue would hammer a service that is already in trouble.
        rest = max(error.after, 1.0 if error.status == 429 else min(self._failures / 20, 2.0))
        self._failed_at, self._rest_until = now, now + rest
        if now - item.created >= self.retry_seconds:
            self._outbox.fail(item, f"{reason}, after {item.tries} tries", now)
        else:
            self._outbox.postpone(item, reason, error.after, now)
