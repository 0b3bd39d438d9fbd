"""Tells an outside monitor that alerts still work."""

import asyncio
import logging
from collections.abc import Callable

from spanwatch.alerts import metrics
from spanwatch.alerts.destinations.base import Transport, Undelivered
from spanwatch.alerts.settings import Heartbeat
from spanwatch.common import clock

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5


async def beat(settings: Heartbeat, healthy: Callable[[], bool], transport: Transport) -> None:
    last = ""
    while True:
        outcome = "skipped"
        if healthy():
            try:
                await transport.post(settings.url, {"event": "heartbeat", "time": clock.now()})
                outcome = "delivered"
            except Undelivered as error:
                outcome = "failed"
                if last != outcome:
                    log.warning("Cannot send the heartbeat: %s", error)
        metrics.HEARTBEATS.labels(outcome).inc()
        last = outcome
        await asyncio.sleep(settings.seconds if outcome == "delivered" else min(settings.seconds, _RETRY_SECONDS))
