"""A real `spanwatch serve` process."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.support.programs import free_port
from tests.support.waiting import until

SPANWATCH = [sys.executable, "-m", "spanwatch"]
# A test of what follows a kill has no need to wait for the default rule.
KILL_AT, EARLY_KILL_AT = "SPANWATCH_DETECTORS__LOOP__KILL_AT", 5


class Answer(NamedTuple):
    status: int
    body: bytes
    headers: Any

    def json(self) -> Any:
        return json.loads(self.body)


class Server:
    """It keeps its ports and its data across restarts. Its working folder is `directory`."""

    processes: Any = subprocess  # or tests.support.forked

    def __init__(self, directory: Path, *args: str, config: str = "", env: Mapping[str, str] | None = None) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.data_dir = directory, directory / "data"
        self.config, self.log = directory / "spanwatch.toml", directory / "server.log"
        self.config.write_text(config)
        self.http, self.grpc = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.http}"
        self.args, self.env = [str(arg) for arg in args], dict(env or {})
        self.env.setdefault(KILL_AT, "" if "kill_at" in config else str(EARLY_KILL_AT))
        self.token: str | None = None  # sent with each request
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, wait: bool = True) -> "Server":
        flags = ["--config", self.config, "--data-dir", self.data_dir, "--http", self.http, "--grpc", self.grpc]
        with self.log.open("ab") as log:
            self.process = self.processes.Popen(
                [*SPANWATCH, "serve", *flags, *self.args],
                cwd=self.directory,
                env=os.environ | self.env,
                stdout=log,
                stderr=log,
            )
        return self.wait_ready() if wait else self

    def wait_ready(self) -> "Server":
        until(self.ready, 120, "the server to be ready")
        return self

    def ready(self) -> bool:
        assert self.process and self.process.poll() is None, self.log.read_text()[-3000:]
        try:
            return self.get("/readyz").status == 200
        except OSError:
            return False

    def became_control(self) -> str:
        """The latest line of its log that says so, which begins with the time."""
        return max((line for line in self.log.read_text().splitlines() if "is the control process" in line), default="")

    def stop(self) -> int | None:
        """An orderly shutdown. Returns the exit code."""
        if self.process is None:
            return None
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.kill()

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def request(self, method: str, path: str, body: bytes | None = None, headers: Mapping[str, str] = {}) -> Answer:
        own = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        try:
            response = urllib.request.urlopen(
                urllib.request.Request(self.url + path, body, own | dict(headers), method=method), timeout=120
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Answer(response.status, response.read(), response.headers)

    def get(self, path: str) -> Answer:
        return self.request("GET", path)

    def post(self, path: str, value: object) -> Answer:
        return self.request("POST", path, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def send(self, otlp: bytes) -> None:
        """Post an OTLP request, protobuf or JSON, and insist on a 200."""
        kind = "application/json" if otlp.startswith(b"{") else "application/x-protobuf"
        answer = self.request("POST", "/v1/traces", otlp, {"Content-Type": kind})
        assert answer.status == 200, answer

    def signal(self, trace_id: str, wait: float = 0, action: str = "") -> Any:
        """The trace's strongest signal, or None. With action="kill" a steer does not end the wait."""
        answer = self.get(f"/v1/signals/{trace_id}?wait={wait}&action={action}")
        assert answer.status in (200, 204), answer
        return answer.json() if answer.status == 200 else None

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples with that name and those labels."""
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def cli(self, *args: str) -> subprocess.CompletedProcess[str]:
        """Run a command against this server."""
        env = os.environ | {"SPANWATCH_URL": self.url} | ({"SPANWATCH_TOKEN": self.token} if self.token else {})
        return self.processes.run([*SPANWATCH, *args], env=env, capture_output=True, text=True, timeout=120)
