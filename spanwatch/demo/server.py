"""The real `spanwatch serve`, as a child process that keeps nothing."""

import asyncio
import os
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import msgspec

from spanwatch.common.errors import UserError
from spanwatch.settings import split_address
from spanwatch.transcripts.conversation import ConversationView

TOKENS = "SPANWATCH_SERVER__TOKENS__"
START_SECONDS = 60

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
    http = http or _free_address()
    url = _claim(http)
    # The user's own settings could send these alerts to real people, or these spans to a real broker.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(TOKENS) or not (name.upper().startswith("SPANWATCH_") or name.upper().endswith("_PROXY"))
    }
    with tempfile.TemporaryDirectory(prefix="spanwatch-demo-") as folder:
        config, log = Path(folder, "demo.toml"), Path(folder, "server.log")
        config.write_text(QUICK_STALL + SETTINGS)
        options = ["--config", str(config), "--http", http, "--grpc", _free_address(), "--webhook", webhook]
        with log.open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "spanwatch", "serve", "--data-dir", f"{folder}/data", *options),
                env=environment,
                stdout=output,
                stderr=output,
            )
        try:
            if not await _becomes_ready(url, process):
                last = log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("spanwatch: ")
                raise UserError(f"the demo's server did not start: {last or 'it gave no reason'}")
            content_token = environment.get(TOKENS + "CONTENT") or environment.get(TOKENS + "OPERATOR")
            yield Server(url, environment.get(TOKENS + "AGENT"), content_token, config, process)
        finally:
            with suppress(ProcessLookupError):
                process.kill()  # its data is about to be deleted
            await process.wait()


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def _claim(http: str) -> str:
    """The URL of this address. It must be free, or the agents might report to some other server there."""
    try:
        host, port = split_address(http)
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET):
            if not port:
                raise ValueError("needs a port above 0")
    except ValueError as error:
        raise UserError(f"--http {error}") from None
    except OSError as error:
        raise UserError(f"cannot listen on {http}: {(error.strerror or '').partition(' (')[0]}") from None
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def _becomes_ready(url: str, process: asyncio.subprocess.Process) -> bool:
    with suppress(TimeoutError):
        async with aiohttp.ClientSession() as session, asyncio.timeout(START_SECONDS):
            while process.returncode is None:
                with suppress(aiohttp.ClientError):
                    async with session.get(f"{url}/readyz") as response:
                        if response.ok:
                            return True
                await asyncio.sleep(0.05)
    return False
