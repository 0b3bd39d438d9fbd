"""Real instrumentors that send messages as OTLP logs, with the real exporters and a scripted model."""

import json
import os
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.frameworks.test_frameworks import environment
from tests.support import provider
from tests.support.files import files_with
from tests.support.waiting import until

pytestmark = pytest.mark.slow

AGENT = Path(__file__).parent / "agents" / "sends_logs.py"
CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
LATEST = {
    "OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental",
    "OTEL_INSTRUMENTATION_GENAI_EMIT_EVENT": "true",
}
INSTRUMENTORS = {
    "openai, a record a message": ("openai", "http", {CAPTURE: "true", "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"}),
    "openai, a record a call": ("openai", "grpc", LATEST | {CAPTURE: "event_only"}),
    "openai, on the span too": ("openai", "http", LATEST | {CAPTURE: "span_and_event"}),
    "openllmetry": ("openllmetry", "http", {}),
    "bedrock": ("bedrock", "grpc", {CAPTURE: "true"}),
}
PAGE = "The CANARY kettle is packed and sent on the day of the order. " * 8
# By question: how often the model searches, what the tool returns, the answer, and the strongest finding.
STORIES = {
    "Where is order 48213?": (1, "[]", "I couldn't find order 48213.", ("empty_result", "record")),
    "What is the fee?": (1, "[]", "I couldn't find it, but it is $12.95.", ("empty_result", "notify")),
    "Where is my kettle?": (12, PAGE, "On its way.", ("loop", "kill")),
}


class ScriptedModel(BaseHTTPRequestHandler):
    """Speaks OpenAI's chat API and Bedrock's Converse."""

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        searches, _, answer, _ = next(story for asked, story in STORIES.items() if asked in str(messages[0]))
        done, call_id, query = len(messages) > 2 * searches, uuid.uuid4().hex, {"query": "CANARY"}
        if self.path.endswith("/converse"):
            use = {"toolUse": {"toolUseId": call_id, "name": "search_orders", "input": query}}
            response = {
                "output": {"message": {"role": "assistant", "content": [{"text": answer} if done else use]}},
                "stopReason": "end_turn" if done else "tool_use",
                "usage": {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110},
            }
        else:
            (chat, _), *_ = provider.APIS.values()
            calls = [] if done else [provider.Call("search_orders", query, call_id)]
            response = chat("gpt-4o-mini", answer if done else "", calls)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def python():
    return environment("logging_clients")


@pytest.fixture
def model_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModel) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{model.server_port}"
        model.shutdown()


@pytest.mark.parametrize("instrumentor", INSTRUMENTORS)
def test_an_agent_is_watched_through_its_logs(instrumentor, python, model_url, serve):
    client, protocol, settings = INSTRUMENTORS[instrumentor]
    server = serve(config="[runs]\ngrace_seconds = 2")
    endpoint = server.url if protocol == "http" else f"http://{server.grpc}"
    env = os.environ | settings | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}

    def closed_run(trace_id):
        answer = server.get(f"/api/runs/{trace_id}")
        return answer.status == 200 and answer.json()["run"]["status"] == "finished" and answer.json()

    for question, (searches, result, _, expected) in STORIES.items():
        command = [python, AGENT, client, protocol, model_url, question, result]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        detail = until(lambda done=done: closed_run(json.loads(done.stdout)))
        found = {(one["detector"], one["action"]) for one in detail["findings"]}
        assert expected in found and (expected[1] != "record" or len(found) == 1), found
        assert (detail["run"]["llm_calls"], detail["run"]["tool_calls"]) == (searches + 1, searches)
    assert server.metric("spanwatch_log_records_total", outcome="read")
    server.stop()
    assert not files_with(server.directory, "CANARY")
