"""What the LiteLLM plug-in and the Claude Code hook cost: python -m benchmarks.gateway [plug-in] [proxy] [hook]"""

import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.kill_latency import running_server
from benchmarks.table import Table, at_most
from spanwatch.agent.gateway import marks
from spanwatch.agent.gateway.guard import GatewayLink, Guard
from spanwatch.agent.gateway.request import Caller
from spanwatch.agent.route import plan_route
from spanwatch.content.results.own_phrases import Phrases
from spanwatch.spans.privacy import Redactor
from tests.frameworks.litellm_proxy import Proxy
from tests.frameworks.test_frameworks import environment
from tests.support.provider import APIS, Call, Provider

PROMPT_BYTES = 100_000
TARGET_MS = 2
# How many turns share the prompt's bytes, and the words of their results.
SHAPES = {
    "50 turns": (50, "order kettle shipped Tuesday 1042 12:30:05 carrier within three days"),
    "300 turns": (300, "order kettle shipped Tuesday 1042 12:30:05 carrier within three days"),
    "one result": (1, "order kettle shipped Tuesday 1042 12:30:05 carrier within three days"),
    "one result, Chinese": (1, "订单 水壶 已发货 星期二 1042 12:30:05 快递 三天内送达"),
}
SEARCH = [Call("search_orders", {"query": "kettle"})]
TOOLS = [{"type": "function", "function": {"name": "search_orders", "parameters": {"type": "object"}}}]
# What LiteLLM itself spends on calling a plug-in.
IDLE_CALLBACK = """
from litellm.integrations.custom_logger import CustomLogger

class Idle(CustomLogger):
    async def async_pre_call_hook(self, user_api_key_dict, cache, data, call_type):
        return data

callback = Idle()
"""


def bodies(shape: str) -> Iterator[bytes]:
    """Each is of a conversation of its own, and has a result that no cache has seen."""
    turns, words = SHAPES[shape]
    chance, vocabulary = random.Random(0), words.split()
    text = " ".join(chance.choices(vocabulary, k=PROMPT_BYTES // turns * len(vocabulary) // len(words.encode())))
    while True:
        mark, messages = f"{chance.getrandbits(32):08x}0", [{"role": "user", "content": "Where is my kettle?"}]
        for turn in range(turns):
            call_id = marks.join(f"call_{turn:024}", mark)
            function = {"name": "search_orders", "arguments": json.dumps({"page": turn})}
            messages += [
                {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]},
                {"role": "tool", "tool_call_id": call_id, "content": f"{mark} {text}"},
            ]
        yield json.dumps({"model": "gpt", "messages": messages, "tools": TOOLS}, ensure_ascii=False).encode()


def guard_ms(url: str, shape: str, requests: int) -> float:
    """The CPU of all that the plug-in does for a request, on every thread, without LiteLLM around it."""
    guard = Guard(GatewayLink(plan_route(url), Redactor(), "bench"), hints=True, phrases=Phrases())
    caller, response = Caller("bench", {"key": "bench"}, "key", {}), APIS["/v1/chat/completions"][0]("gpt", "", SEARCH)
    source, seconds = bodies(shape), 0.0
    with closing(guard.link):
        guard.link.ready(30)
        for _ in range(requests):
            body = json.loads(next(source))
            start = time.process_time()
            call = guard.admit(caller, body)
            marks.remove(body["messages"])
            call.marked(response)
            step = call.step("model", "gpt-4o-mini")
            step.finish = "tool_calls"
            guard.report(call, step, response)
            guard.link.flush(30)  # a request to the server for each span, as in a quiet proxy
            seconds += time.process_time() - start
        if guard.link.stats.sent != requests:
            raise RuntimeError("the server did not get every span")
    return seconds / requests * 1e3


def plug_in(requests: int = 300) -> None:
    table = Table("The plug-in's own work, with a 100 kB prompt", "prompt", "CPU a request", "target")
    with running_server() as server:
        for shape in SHAPES:
            ms = guard_ms(server.url, shape, requests)
            table.row(shape, f"{ms:.2f} ms", at_most(ms, TARGET_MS, " ms"))


def _proxy_ms(proxy: Proxy, requests: list[bytes]) -> float:
    def cpu() -> float:  # the scheduler's count, which is finer than clock ticks
        tasks = Path(f"/proc/{proxy.pid}/task").iterdir()
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e6

    headers = {"Authorization": "Bearer sk-bench-bench-", "Content-Type": "application/json"}
    start = cpu()
    with closing(HTTPConnection(proxy.url.removeprefix("http://"))) as connection:
        for body in requests:
            connection.request("POST", "/v1/chat/completions", body, headers)
            response = connection.getresponse()
            if b"search_orders" not in (answer := response.read()):
                raise RuntimeError(f"the proxy answered {response.status}: {answer[:200]!r}")
    time.sleep(0.1)  # LiteLLM logs a call after it has answered
    return (cpu() - start) / len(requests)


def proxy(rounds: int = 20, requests: int = 10) -> None:
    """Three real proxies take the same requests in turn. Linux only."""
    python = environment("litellm_proxy")
    with ExitStack() as stack:
        server = stack.enter_context(running_server())
        provider = stack.enter_context(Provider(lambda request: SEARCH, latency=0))
        proxies = []
        for settings in ({"callbacks": []}, {"callbacks": ["idle.callback"]}, {}):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (folder / "idle.py").write_text(IDLE_CALLBACK)
            one = Proxy(python, folder, provider.url, env={"SPANWATCH_URL": server.url}, settings=settings)
            proxies.append(stack.enter_context(closing(one)))
            one.wait_ready(workers=1)
        columns = "prompt", "with no callback", "an idle callback adds", "the plug-in adds", "target"
        table = Table("The whole proxy, with a 100 kB prompt", *columns)
        for shape in SHAPES:
            source, tries = bodies(shape), []
            for _ in range(1 + rounds):
                batch = [next(source) for _ in range(requests)]
                tries.append([_proxy_ms(one, batch) for one in proxies])
                provider.requests.clear()
            bare = statistics.median(without for without, _, _ in tries[1:])
            idle = statistics.median(idling - without for without, idling, _ in tries[1:])
            added = statistics.median(guarded - without for without, _, guarded in tries[1:])
            table.row(shape, f"{bare:.1f} ms", f"{idle:.2f} ms", f"{added:.2f} ms", at_most(added, TARGET_MS, " ms"))


def hook(repeats: int = 20) -> None:
    """With compiled bytecode, as an installed package has: the first try writes it, and does not count."""

    def cpu_ms(command: list[str], events: list[dict]) -> str:
        times = []
        for event in events:
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            done = subprocess.run(command, input=json.dumps(event).encode(), env=variables, capture_output=True)
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
            if done.returncode or done.stdout:
                raise RuntimeError(f"the hook answered {done.stdout + done.stderr!r}")
            times.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
        return f"{statistics.median(times[1:]) * 1e3:.0f} ms"

    def events(name: str, size: int = 0) -> list[dict]:
        result = "The kettle ships on Tuesday. " * (size // 29)
        call = {"tool_name": "Read", "tool_use_id": "toolu_1", "tool_input": {}, "tool_response": result}
        return [
            {"hook_event_name": name, "session_id": str(uuid.uuid4()), "tool_calls": [call]} for _ in range(1 + repeats)
        ]

    with running_server() as server, tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"SPANWATCH_URL": server.url, "XDG_CACHE_HOME": cache}
        variables |= {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-m", "spanwatch.agent", "claude-code"]
        table = Table("The Claude Code hook", "event", "CPU, with start-up")
        table.row("Python alone", cpu_ms([sys.executable, "-c", ""], events("")))
        table.row("before a tool call", cpu_ms(command, events("PreToolUse")))
        table.row("after a turn, with a 2 kB result", cpu_ms(command, events("PostToolBatch", 2000)))
        table.row("after a turn, with a 1 MB result", cpu_ms(command, events("PostToolBatch", 1_000_000)))


PARTS = {"plug-in": plug_in, "proxy": proxy, "hook": hook}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"no part {unknown.pop()}; there are {', '.join(PARTS)}")
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
