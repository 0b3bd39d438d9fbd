"""A real OpenTelemetry Collector, built by deploy/collector/build."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.programs import free_port, require

FOLDER = Path(__file__).parents[2] / "deploy" / "collector"


@dataclass(frozen=True)
class Collector:
    url: str  # of its OTLP/HTTP receiver
    pid: int


def collector_program() -> str:
    require("go")
    return subprocess.run([FOLDER / "build"], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


@contextmanager
def running_collector(*configs: str | Path, **variables: str) -> Iterator[Collector]:
    """Later `configs` override earlier ones. `variables` go in its environment."""
    port = free_port()
    environment = {**os.environ, "COLLECTOR_HTTP": f"127.0.0.1:{port}", "COLLECTOR_GRPC": "127.0.0.1:0", **variables}
    quiet = "yaml:service::telemetry::logs::level: warn"
    command = [collector_program(), *(f"--config={config}" for config in [*configs, quiet])]
    with subprocess.Popen(command, env=environment) as process:
        try:
            deadline = time.monotonic() + 60
            while not listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("the Collector did not start")
                time.sleep(0.05)
            yield Collector(f"http://127.0.0.1:{port}", process.pid)
        finally:
            process.kill()


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
