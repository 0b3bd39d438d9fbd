"""The real `spanwatch serve`, as a child process that keeps nothing."""

import asyncio
import os
import re
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import msgspec

from spanwatch.common.errors import UserError
from spanwatch.settings.sections import split_address
from spanwatch.transcripts.conversation import ConversationView

TOKENS = "SPANWATCH_SERVER__TOKENS__"

SETTINGS = """
[runs]
grace_seconds = 1

[detectors.quality.floors]
groundedness = 0.5
"""
# By default a stall takes five minutes and is only recorded.
QUICK_STALL = """
[detectors.stall]
seconds = 3
action = "notify"
"""


@dataclass(frozen=True)
class Server:
    url: str
    token: str | None
    content_token: str | None
    config: Path
    process: asyncio.subprocess.Process

    def slow_down(self) -> None:
        """Go back to the usual stall, for real agents that someone may point here. The server reloads the file."""
        self.config.write_text(SETTINGS)

    async def conversation(self, trace_id: str) -> ConversationView | None:
        """What is recorded of a run so far."""
        headers = {"Authorization": f"Bearer {self.content_token}"} if self.content_token else {}
        async with aiohttp.request("GET", f"{self.url}/api/runs/{trace_id}/transcript", headers=headers) as response:
            return msgspec.json.decode(await response.read(), type=ConversationView) if response.ok else None


@asynccontextmanager
async def serving(http: str | None, webhook: str) -> AsyncIterator[Server]:
    try:
        host, _ = split_address(http := http or "127.0.0.1:0")
    except ValueError as error:
        raise UserError(f"--http {error}") from None
    host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, http.rpartition(":")[0])
    # The user's own settings could send these alerts to real people, or these spans to a real broker.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(TOKENS) or not (name.upper().startswith("SPANWATCH_") or name.upper().endswith("_PROXY"))
    }
    with tempfile.TemporaryDirectory(prefix="spanwatch-demo-") as folder:
        config, log = Path(folder, "demo.toml"), Path(folder, "server.log")
        config.write_text(QUICK_STALL + SETTINGS)
        options = ["--config", str(config), "--http", http, "--grpc", "off", "--webhook", webhook]
        with log.open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "spanwatch", "serve", "--data-dir", f"{folder}/data", *options),
                env=environment,
                stdout=output,
                stderr=output,
            )
        try:
            url = f"http://{host}:{await _port_when_ready(process, log)}"
            content_token = environment.get(TOKENS + "CONTENT") or environment.get(TOKENS + "OPERATOR")
            yield Server(url, environment.get(TOKENS + "AGENT"), content_token, config, process)
        finally:
            with suppress(ProcessLookupError):
                process.kill()  # its data is about to be deleted
            await process.wait()


async def _port_when_ready(process: asyncio.subprocess.Process, log: Path) -> str:
    """Its own log says so, since whatever answers at its address may be some other server."""
    while not (ready := re.search(r"ready: .*:(\d+)\n", log.read_text(errors="replace"))):
        if process.returncode is not None:
            last = log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("spanwatch: ")
            raise UserError(last or "the demo's server did not start, and gave no reason")
        await asyncio.sleep(0.05)
    return ready[1]
