"""A real LiteLLM proxy with the plug-in, and a relay that keeps all that it sends to spanwatch."""

import json
import os
import select
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.request import urlopen

import yaml

from tests.docs import blocks
from tests.frameworks.stopping import QUIET
from tests.support.programs import free_port
from tests.support.waiting import until

PROVIDER_KEY = "sk-CANARY-of-the-provider"
# Each of these is fetched from the internet unless it is marked local.
LOCAL = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
# Virtual keys need a database. This gives a key sk-CANARY-ALIAS-TEAM the same fields, and notes which worker saw it.
SIGN_IN = """
import os
from litellm.proxy._types import UserAPIKeyAuth

async def check(request, api_key):
    with open("workers", "a") as workers:
        print(os.getpid(), file=workers)
    alias, team = api_key.split("-")[2:]
    return UserAPIKeyAuth(api_key=api_key, key_alias=alias or None, team_id=team or None)
"""
MCP_SERVER = """
from mcp.server import MCPServer

server = MCPServer("shop")

@server.tool()
def search_orders(query: str) -> str:
    return "The LAST order is a CANARY kettle."

server.run()
"""


class Proxy:
    def __init__(self, python: Path, folder: Path, provider: str, *args: str, env: dict, settings: dict) -> None:
        models = {"gpt": ("openai/gpt-4o-mini", f"{provider}/v1"), "claude": ("anthropic/claude-sonnet-4-5", provider)}
        models["broken"] = "openai/gpt-4o-mini", f"{provider}/nowhere"
        models["gemini"] = "gemini/gemini-2.5-flash", provider
        models["instruct"] = "text-completion-openai/gpt-3.5-turbo-instruct", f"{provider}/v1"
        models["stronger"] = "openai/gpt-4o", f"{provider}/v1"
        config = yaml.safe_load(blocks("guides/connect/litellm.md", "yaml")[0])
        config["litellm_settings"] |= settings
        config["general_settings"] = {"custom_auth": "sign_in.check", "master_key": f"sk-CANARY-{'master' * 5}"}
        shop = {"transport": "stdio", "command": "python", "args": ["shop.py"], "allow_all_keys": True}
        config["mcp_servers"] = {"shop": shop} if "LITELLM_ENABLE_MCP_STDIO" in env else {}
        config["model_list"] = [
            {"model_name": name, "litellm_params": {"model": model, "api_base": base, "api_key": PROVIDER_KEY}}
            for name, (model, base) in models.items()
        ]
        (folder / "config.yaml").write_text(json.dumps(config))
        (folder / "sign_in.py").write_text(SIGN_IN)
        (folder / "shop.py").write_text(MCP_SERVER)
        port = free_port()
        self.url, self.log, self._folder = f"http://127.0.0.1:{port}", folder / "proxy.log", folder
        command = [python.with_name("litellm"), "--config", "config.yaml", "--host", "127.0.0.1", "--port", str(port)]
        environment = os.environ | QUIET | {f"LITELLM_LOCAL_{name}": "True" for name in LOCAL} | env
        environment |= {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "ANTHROPIC_API_BASE": provider}
        environment |= {"ANTHROPIC_API_KEY": PROVIDER_KEY}
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                [*command, *args], cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_ready(self, workers: int) -> None:
        def ready() -> bool:
            assert self._process.poll() is None, self.log.read_text()[-3000:]
            if self.log.read_text().count("Application startup complete") < workers:
                return False
            with suppress(OSError), urlopen(f"{self.url}/health/liveliness", timeout=30):
                return True
            return False

        until(ready, 300, "the proxy to be ready")

    def workers(self) -> set[str]:
        """Those that have had a request."""
        return set((self._folder / "workers").read_text().split())

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Relay(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target: str) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        host, _, port = target.partition(":")
        self.target, self.url = (host, int(port)), f"http://127.0.0.1:{self.server_address[1]}"
        self.sent = bytearray()
        self.passing: set[socket.socket] = set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def go_silent(self) -> None:
        """Drop the present connections as a NAT does, and tell neither end."""
        self.passing.clear()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Connection(BaseRequestHandler):
    server: Relay

    def handle(self) -> None:
        with suppress(OSError), socket.create_connection(self.server.target) as onward:
            other = {self.request: onward, onward: self.request}
            self.server.passing.add(self.request)
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                if source is self.request:
                    self.server.sent += data
                if self.request in self.server.passing:
                    other[source].sendall(data)
