"""Real servers for tests."""

import os
import secrets
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

from spanwatch.detectors.builtin.loop.table import LoopSettings
from spanwatch.detectors.loading import _settings_model
from tests.support import forked
from tests.support.broker import Broker
from tests.support.receiver import Receiver
from tests.support.server import EARLY_KILL_AT, KILL_AT, Server

pytest.register_assert_rewrite("tests.frameworks.stopping")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

DEFAULT_KILL_AT = LoopSettings.kill_at
ABOUT_DEFAULTS = {"backtest", "demo", "detectors", "manual", "spans", "testing"}  # folders of tests
FRESH_PROCESSES = {"demo", "deploy", "frameworks", "manual"}  # the others fork their servers, which is quicker
WITH_COMMANDS = {"console", "transcripts"}  # these also compare a server with `spanwatch replay`


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """The folders with long waits come first, so that no process is left alone with one at the end."""
    items.sort(
        key=lambda item: item.path.parent.name not in ("hosts", "erasure", "budgets", "demo", "deploy", "console")
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """In the other folders a loop is only the way to get a kill, so it comes early, as on every `Server`."""
    folder = item.path.relative_to(Path(__file__).parent).parts[0]
    if (kill_at := DEFAULT_KILL_AT if folder in ABOUT_DEFAULTS else EARLY_KILL_AT) != LoopSettings.kill_at:
        LoopSettings.kill_at = kill_at
        _settings_model.cache_clear()  # it holds the defaults
    Server.processes = subprocess if folder in FRESH_PROCESSES else forked
    os.environ.pop(KILL_AT, None)
    if folder in WITH_COMMANDS:
        os.environ[KILL_AT] = str(EARLY_KILL_AT)


@pytest.fixture(scope="session")
def kafka(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """The address of a broker that all tests share. It applies retention and compaction as soon as they are due."""
    waits = ("log.retention.check.interval.ms", "log.cleaner.backoff.ms", "log.initial.task.delay.ms")
    with Broker(tmp_path_factory.mktemp("kafka"), dict.fromkeys(waits, "500")) as broker:
        yield broker.address


@pytest.fixture
def prefix() -> str:
    """This test's topics are PREFIX.*, and its input topic is PREFIX.in."""
    return f"t{secrets.token_hex(4)}"


@pytest.fixture
def serve(tmp_path: Path, prefix: str) -> Iterator[Callable[..., Server]]:
    """Starts servers, with `tmp_path` on their import path. Those on Kafka form one cluster under `prefix`."""
    servers: list[Server] = []

    def start(*args: str, config: str = "", env: dict[str, str] | None = None, wait: bool = True) -> Server:
        own = {"PYTHONPATH": str(tmp_path)}
        if "--kafka" in args and "[kafka]" not in config:
            topics = {"PREFIX": prefix, "INPUT_TOPIC": f"{prefix}.in", "PARTITIONS": "3"}
            own |= {f"SPANWATCH_KAFKA__{key}": value for key, value in topics.items()}
        servers.append(Server(tmp_path / f"server-{len(servers)}", *args, config=config, env=own | (env or {})))
        return servers[-1].start(wait)

    yield start
    for server in servers:
        server.kill()
        print(f"--- {server.log}\n{server.log.read_text(errors='replace')[-6000:]}")


@pytest.fixture
def receiver() -> Iterator[Receiver]:
    with closing(Receiver()) as receiver:
        yield receiver
