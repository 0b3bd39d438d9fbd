"""Real agents that repeat themselves: those that work finish, and those that loop are stopped."""

import json
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.frameworks.stopping import DRIVE, model_environment, set_up_code
from tests.frameworks.test_frameworks import environment
from tests.support.server import Server
from tests.support.waiting import until

pytestmark = pytest.mark.slow

FINISHED = {"answer": "Done."}
LATENCY = 0.1


class Obedient(BaseHTTPRequestHandler):
    """A model that calls the tool that its task names, as often as the task says."""

    def log_message(self, *_: object) -> None:
        pass

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        tool, times = next(each["content"] for each in request["messages"] if each["role"] == "user").split(":")
        made = sum(each["role"] == "tool" for each in request["messages"])
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Done."}}
        if made < int(times):
            name = request["tools"][0]["function"]["name"] if tool == "handoff" else tool
            call = {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": {"name": name, "arguments": "{}"}}
            choice |= {"finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": [call]}}
        usage = {"prompt_tokens": 300 + 40 * made, "completion_tokens": 15, "total_tokens": 315 + 40 * made}
        head = {"id": uuid.uuid4().hex, "object": "chat.completion", "created": 0, "model": "gpt-4o-mini"}
        body = json.dumps(head | {"choices": [choice], "usage": usage}).encode()
        time.sleep(LATENCY)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Model(ThreadingHTTPServer):
    request_queue_size = 100

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Obedient)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, *_: object) -> None:
        """A stopped agent hangs up."""


@pytest.fixture(scope="module")
def perform() -> Iterator[Callable[..., list[dict]]]:
    python, model = environment("openai_agents"), Model()
    threading.Thread(target=model.serve_forever, daemon=True).start()

    def run(server: Server, *tasks: str) -> list[dict]:
        command = [python, DRIVE.with_name("repeaters.py"), set_up_code("OpenAI Agents SDK"), server.url, *tasks]
        done = subprocess.run(command, env=model_environment(model), capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    yield run
    model.shutdown()


def learned(server: Server) -> str:
    answer = server.get("/api/doctor")
    agents = answer.json()["diagnoses"] if answer.status == 200 else []
    return " ".join(lesson["text"] for agent in agents for lesson in agent["learned"])


@pytest.mark.parametrize("host", ["embedded", "kafka"])
def test_work_finishes_loops_stop_and_habits_hold(host, perform, serve, request):
    flags = ["--kafka", request.getfixturevalue("kafka")] if host == "kafka" else []
    server = serve(*flags, config="[runs]\ngrace_seconds = 0.5")

    *work, circle, search = perform(
        server, "check_export:40", "pop_job:40", "move:40", "handoff:60", "search_orders:60"
    )
    assert work == [FINISHED] * 3
    assert "handed over in a circle" in circle["reason"]
    assert "stuck for 5 turns" in search["reason"]

    assert perform(server, *["pop_job:1"] * 25, *["move:1"] * 50) == [FINISHED] * 75
    until(lambda: "Good runs repeat move at most 39 times" in learned(server))
    server.kill()
    server.start()
    assert "Good runs repeat move at most 39 times" in until(lambda: learned(server))

    mark = {"finding_id": search["signal_id"], "right": False, "author": "ops"}
    until(lambda: server.post("/api/verdicts", mark).status == 201)
    until(lambda: "marked wrong" in learned(server))
    beyond, within, again = perform(server, "move:100", "search_orders:10", "search_orders:60")
    assert beyond == within == FINISHED
    assert "stuck for 10 turns" in again["reason"]
