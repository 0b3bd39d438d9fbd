"""Runs a host behind its ports, until it is told to stop."""

import asyncio
import logging
import os
import signal
import socket
import ssl
import sys
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from aiohttp import web

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.control.safeguards import blown_fuses
from spanwatch.judge.worker import Judge
from spanwatch.settings.reloading import LOOK_SECONDS, SettingsFile
from spanwatch.settings.sections import ServerSettings, Settings, split_address
from spanwatch.streams import metrics
from spanwatch.streams.host import Host
from spanwatch.streams.runtime import prepare
from spanwatch.streams.tasks import race
from spanwatch.streams.watchdog import Watchdog
from spanwatch.web.agents.receiver import Receiver
from spanwatch.web.app import create_app

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

log = logging.getLogger(__name__)

LOOP = "the event loop"
CLOCK_FILE = "clock.json"
CLOCK_SECONDS = 5


def serve(load: Callable[[], Settings], config: Path | None) -> None:
    """`load` gives the settings, at the start and whenever `config` changes."""
    os.umask(0o077)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    settings = load()
    host = _host(settings, prepare(server=True))
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_serve(host, load, config))


def _host(settings: Settings, watchdog: Watchdog) -> Host:
    if settings.kafka.bootstrap:
        from spanwatch.streams.kafka.host import KafkaHost

        return KafkaHost(settings, watchdog)
    from spanwatch.streams.embedded.host import Embedded

    clock.steady.resume(settings.server.data_dir / CLOCK_FILE)
    return Embedded(settings, watchdog)


async def _serve(host: Host, load: Callable[[], Settings], config: Path | None) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    metrics.expose(host.context, lambda: _gauges(host))
    async with AsyncExitStack() as ports:
        where = await _listen(host, ports)
        work = race(host.run(lambda: _announce(host, f"ready: {where}")), _until_stopped(host, stop))
        chores = [_beat(host), _review_clock(), host.keep_recording(), Judge(host).run()]
        chores.append(host.refusals.run(healthy=lambda: host.problem() is None))
        if config:
            chores.append(_reload(host, load, config))
        await race(work, *chores)


async def _until_stopped(host: Host, stop: asyncio.Event) -> None:
    await stop.wait()
    log.info("stopping")
    host.signals.close()


async def _listen(host: Host, ports: AsyncExitStack) -> str:
    settings, receiver = host.settings.server, Receiver(host)
    runner = web.AppRunner(create_app(receiver), access_log=None, shutdown_timeout=1, auto_decompress=False)
    await runner.setup()
    ports.push_async_callback(runner.cleanup)
    name, port = split_address(settings.http)
    try:
        await web.TCPSite(runner, name, port, ssl_context=_tls(settings), backlog=1024).start()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UserError(f"cannot listen on {settings.http} for HTTP: {cause}. Choose another with --http") from None
    scheme = "https" if settings.tls_cert else "http"
    host.url = settings.advertise or f"{scheme}://{_reachable(name)}:{runner.addresses[0][1]}"
    if settings.grpc == "off":
        return f"OTLP/HTTP and console at {host.url}"
    from spanwatch.web.agents import grpc

    server, port = grpc.listen(receiver)
    await server.start()
    ports.push_async_callback(server.stop, 1)
    return f"OTLP/HTTP and console at {host.url}, OTLP/gRPC at {settings.grpc.rpartition(':')[0]}:{port}"


def _reachable(name: str) -> str:
    if name in ("0.0.0.0", "::"):
        return socket.gethostname()
    return f"[{name}]" if ":" in name else name


def _tls(settings: ServerSettings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise UserError(f"server.tls_cert and tls_key are not a PEM certificate and its key: {error}") from None
    return context


async def _review_clock() -> None:
    while True:
        clock.steady.review()
        await asyncio.sleep(CLOCK_SECONDS)


def _announce(host: Host, news: str) -> None:
    """The server has started, or has new settings."""
    host.refusals.wake()
    log.info("%s", news)
    settings = host.settings
    names = dict.fromkeys(plugin.name for plugin in host.context.plugins)
    log.info("detectors: %s", ", ".join(names))
    log.info("alerts go to: %s", ", ".join(settings.alerts.destinations) or "the console only")
    if settings.recording.otlp:
        log.info("recording: the content of flagged runs is kept, masked")
    if settings.judge.url:
        log.info("judge: recorded runs are sent to %s to be scored", settings.judge.model)
    if settings.shadow:
        log.info("shadow mode: detectors send no signals")


def _gauges(host: Host) -> Iterator[tuple[str, str, float]]:
    yield "spanwatch_ready", "1 while spans can be taken.", host.problem() is None
    yield "spanwatch_open_runs", "Runs in progress.", host.open_runs()
    yield "spanwatch_signal_listeners", "Clients waiting for signals.", host.signals.listening
    yield "spanwatch_kills_paused", "Pauses in force.", sum(hold.verb == "pause" for hold in host.orders.holds.values())
    yield "spanwatch_fuses_blown", "Agents whose kills the fuse withholds.", blown_fuses(host.published)


async def _beat(host: Host) -> None:
    while True:
        host.watchdog.limit = host.settings.limits.watchdog_seconds
        if host.started:  # restoring a large state takes as long as it takes
            host.watchdog.beat(LOOP)
        await asyncio.sleep(1)


async def _reload(host: Host, load: Callable[[], Settings], config: Path) -> None:
    file = SettingsFile(config)
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        if not (host.started and file.changed()):
            continue
        try:
            if file.contents == b"":  # more likely a failed write than a wish to drop shadow mode and every policy
                raise UserError(f"{config} is empty; to go back to the defaults, leave a comment in it")
            host.configure(_keeping_ports(load(), host.settings))
        except UserError as error:
            metrics.RELOADS.labels("failed").inc()
            log.error("the last good settings stay in force: %s", error)
            host.settings_problem = str(error)
        else:
            host.settings_problem = ""
            file.adopted()
            metrics.RELOADS.labels("ok").inc()
            _announce(host, f"reloaded {config}")


def _keeping_ports(new: Settings, old: Settings) -> Settings:
    """Tokens and allowed hosts may change. What is already open may not."""
    if old.server.tokens.holders and not new.server.tokens.holders:
        raise UserError("removing all tokens needs a restart")
    server = old.server.model_copy(update={"tokens": new.server.tokens, "allowed_hosts": new.server.allowed_hosts})
    if (server, old.kafka) != (new.server, new.kafka):
        log.warning("changes to [kafka], and to [server] beyond tokens and allowed_hosts, need a restart")
    return new.model_copy(update={"server": server, "kafka": old.kafka})
