"""A real Apache Kafka, run by deploy/kafka/broker."""

import asyncio
import os
import subprocess
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiokafka import AIOKafkaClient
from aiokafka.errors import KafkaError

from tests.support.programs import free_port, require

SCRIPT = Path(__file__).parents[2] / "deploy" / "kafka" / "broker"
# Long enough for the first start on a machine, which downloads Kafka.
START_SECONDS = 300


def class_path() -> str:
    """Kafka's jars, where the script keeps them once a broker has run."""
    checksum = subprocess.check_output(["cksum", SCRIPT.with_name("pom.xml")], text=True).split()[0]
    return f"{os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache'}/spanwatch/kafka/{checksum}/*"


class Broker:
    """One node, which keeps its address and data across restarts.

    `properties` override the script's and are read at each start. Keep `PLAINTEXT://{address}` among any `listeners`.
    """

    def __init__(self, directory: Path, properties: Mapping[str, str] | None = None) -> None:
        require("java")
        require("mvn")
        self.directory = Path(directory)
        self.properties = dict(properties or {})
        self.arguments: list[str] = []  # more for the script
        self.env: dict[str, str] = {}
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.log = self.directory / "broker.log"
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Broker":
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> "Broker":
        """Returns once the broker answers a metadata request."""
        self.directory.mkdir(parents=True, exist_ok=True)
        extras = [f"{name}={value}" for name, value in self.properties.items()] + self.arguments
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [SCRIPT, str(self.port), self.directory, *extras], env=os.environ | self.env, stdout=log, stderr=log
            )
        deadline = time.monotonic() + START_SECONDS
        # In a thread, so that a test with a running event loop can restart its broker.
        with ThreadPoolExecutor(1) as thread:
            while not thread.submit(asyncio.run, self._answers()).result():
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.kill()
                    raise RuntimeError(f"Kafka did not start:\n{self.log.read_text()[-3000:]}")
                time.sleep(0.1)
        return self

    def stop(self) -> None:
        """An orderly shutdown."""
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(60)
            finally:
                self.kill()

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    async def _answers(self) -> bool:
        client = AIOKafkaClient(bootstrap_servers=self.address, request_timeout_ms=5000)
        try:
            # A bare connection first, since aiokafka logs each refusal as an error.
            _, writer = await asyncio.open_connection("127.0.0.1", self.port)
            writer.close()
            await client.bootstrap()
            return bool(client.cluster.brokers())
        except (KafkaError, OSError):
            return False
        finally:
            await client.close()
