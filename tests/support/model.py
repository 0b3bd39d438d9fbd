"""A scripted model that speaks OpenAI's chat completions API on loopback.

A prompt names its script and its run as TASK-SCRIPT-NAME, and in a conversation the latest counts. `SEARCHES` has what
each script asks for, turn by turn, before it answers. `hang` gives no answer, and `stuck` none after its first.
As OpenAI's API does, it refuses a conversation in which a tool call has no reply, or a reply no call.
"""

import json
import re
import threading
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LATENCY = 0.25  # quicker than nearly any real model
LOOP_CALLS = 30
ANSWER = "The kettle ships on Tuesday."
SEARCHES = {
    "loop": ["blue kettle"] * LOOP_CALLS,
    "healthy": ["kettle", "toaster", "last"],
    "slow": ["slow", "kettle"],
    "between": ["kettle", "toaster"],
    "hang": [],
    "stuck": ["kettle"],
    "budget": [f"item {number}" for number in range(LOOP_CALLS)],
    "together": [("quick", "slow", "slower")],  # parallel calls
    "among": [("slower", "kettle", "toaster")],
    "next": ["teapot"],
}


class Model(ThreadingHTTPServer):
    """`calls` holds the Unix time of each request, by task, `prompts` its messages and `models` its model.

    GET /TASK counts them.
    """

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls: dict[str, list[float]] = defaultdict(list)
        self.prompts: dict[str, list[list[dict]]] = defaultdict(list)
        self.models: dict[str, list[str]] = defaultdict(list)
        self.closing = threading.Event()

    def __enter__(self) -> "Model":
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Model

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        self._answer("application/json", str(len(self.server.calls[self.path[1:]])))

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if not body:  # a stopped agent has hung up after its headers
            return
        request = json.loads(body)
        *_, task = re.finditer(r"TASK-([a-z]+)-\w+", body)
        if unpaired := _unpaired(request["messages"]):
            error = {"type": "invalid_request_error", "message": f"tool calls and replies do not pair up: {unpaired}"}
            self._answer("application/json", json.dumps({"error": error}), status=400)
            return
        self.server.prompts[task[0]].append(request["messages"])
        self.server.models[task[0]].append(request.get("model", ""))
        calls = self.server.calls[task[0]]
        calls.append(time.time())
        turn, searches = len(calls), SEARCHES[task[1]]
        self.server.closing.wait(None if task[1] in ("hang", "stuck") and turn > len(searches) else LATENCY)

        message: dict = {"role": "assistant", "content": None}
        if turn <= len(searches):
            asked = searches[turn - 1]
            queries = [asked] if isinstance(asked, str) else asked
            message["tool_calls"] = [_call(index, "search_orders", query=query) for index, query in enumerate(queries)]
        elif any(tool["function"]["name"] == "final_answer" for tool in request.get("tools", ())):
            message["tool_calls"] = [_call(0, "final_answer", answer=ANSWER)]
        else:
            message["content"] = ANSWER
        finish = "tool_calls" if "tool_calls" in message else "stop"
        head = {"id": f"chatcmpl-{task[0]}-{turn}", "created": int(time.time()), "model": "gpt-4o-mini-2024-07-18"}
        usage = {"prompt_tokens": 500 * turn, "completion_tokens": 20, "total_tokens": 500 * turn + 20}
        if request.get("stream"):
            chunks = [
                {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
                {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
                {"choices": [], "usage": usage},
            ]
            events = [json.dumps(head | chunk | {"object": "chat.completion.chunk"}) for chunk in chunks]
            self._answer("text/event-stream", "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]))
        else:
            choices = [{"index": 0, "message": message, "finish_reason": finish}]
            whole = head | {"object": "chat.completion", "choices": choices, "usage": usage}
            self._answer("application/json", json.dumps(whole))

    def _answer(self, content_type: str, text: str, status: int = 200) -> None:
        with suppress(ConnectionError):  # a stopped agent hangs up
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())


def _unpaired(messages: list[dict]) -> set[str]:
    """The ids of the first tool calls that their replies do not follow at once, or of a reply to no call."""
    waiting: set[str] = set()
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                return {message["tool_call_id"]}
            waiting.remove(message["tool_call_id"])
        elif waiting:
            break
        else:
            waiting = {call["id"] for call in message.get("tool_calls") or ()}
    return waiting


def _call(index: int, name: str, **arguments: str) -> dict:
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
