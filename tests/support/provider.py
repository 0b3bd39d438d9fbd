"""A model provider on loopback that speaks chat completions, Responses and Anthropic's messages, streamed or not.

It also speaks Gemini's generateContent and plain completions, compacts, and gives responses in the background.

A test gives it a script: a function from a request's body to the model's reply.
"""

import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 1000, 400, 20  # the input includes what was cached


class Call(NamedTuple):
    tool: str
    arguments: dict
    id: str = ""  # a random one if it is left out


Reply = str | list[Call]


class Request(NamedTuple):
    time: float
    body: dict

    @property
    def text(self) -> str:
        return json.dumps(self.body, ensure_ascii=False)


class Provider(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, script: Callable[[Request], Reply], latency: float = 0.25) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.latency = script, latency
        self.requests: list[Request] = []
        self.polls: dict[str, list[dict]] = {}  # for each response in the background, its states to come

    def asked(self, words: str) -> list[Request]:
        """The requests that hold these words."""
        return [request for request in self.requests if words in request.text]

    def __enter__(self) -> "Provider":
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Provider

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        if not (states := self.server.polls.get(self.path.rpartition("/")[2])):
            return self.send_error(404)
        return self._answer("application/json", json.dumps(states.pop(0) if len(states) > 1 else states[0]))

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        path = self.path.partition("?")[0]
        api = (APIS | _OTHER_APIS).get(path.rpartition(":")[2])
        if api is None:
            return self.send_error(404)
        self.server.requests.append(request := Request(time.time(), body))
        time.sleep(self.server.latency)
        reply = self.server.script(request)
        text, calls = (reply, []) if isinstance(reply, str) else ("", reply)
        calls = [call._replace(id=call.id or f"call_{secrets.token_hex(12)}") for call in calls]
        whole, stream = api
        response = whole(body.get("model", "gemini-2.5-flash"), text, calls)
        if body.get("stream") or path.endswith("streamGenerateContent"):
            return self._answer("text/event-stream", "".join(stream(response)))
        if body.get("background"):
            done = response | {"background": True, "metadata": body.get("metadata")}
            response = done | {"status": "queued", "output": [], "usage": None}
            self.server.polls[done["id"]] = [response | {"status": "in_progress"}, done]
        return self._answer("application/json", json.dumps(response))

    def _answer(self, content_type: str, text: str) -> None:
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())


def _event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n"


def _chat(model: str, text: str, calls: list[Call]) -> dict:
    message: dict = {"role": "assistant", "content": text or None}
    for index, call in enumerate(calls):
        function = {"name": call.tool, "arguments": json.dumps(call.arguments)}
        tool_call = {"index": index, "id": call.id, "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(tool_call)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}],
        "usage": {
            "prompt_tokens": INPUT_TOKENS,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
            "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
        },
    }


def _chat_stream(response: dict) -> Iterator[str]:
    [choice] = response["choices"]
    head = response | {"object": "chat.completion.chunk", "usage": None}
    for chunk in (
        {"choices": [{"index": 0, "delta": choice["message"], "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        {"choices": [], "usage": response["usage"]},
    ):
        yield f"data: {json.dumps(head | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def _responses(model: str, text: str, calls: list[Call]) -> dict:
    output: list[dict] = [
        {"type": "function_call", "call_id": call.id, "name": call.tool, "arguments": json.dumps(call.arguments)}
        for call in calls
    ]
    if text:
        part = {"type": "output_text", "text": text, "annotations": []}
        output.append({"type": "message", "role": "assistant", "content": [part]})
    return {
        "id": f"resp_{secrets.token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "completed",
        "output": [item | {"id": f"item_{secrets.token_hex(12)}", "status": "completed"} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": INPUT_TOKENS,
            "output_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
            "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _responses_stream(response: dict) -> Iterator[str]:
    yield _event("response.created", response=response | {"status": "in_progress", "output": [], "usage": None})
    for index, item in enumerate(response["output"]):
        opening = {"content": []} if item["type"] == "message" else {"arguments": ""}
        yield _event("response.output_item.added", output_index=index, item=item | opening)
        place = {"item_id": item["id"], "output_index": index}
        if item["type"] == "message":
            yield _event("response.output_text.delta", **place, content_index=0, delta=item["content"][0]["text"])
        else:
            yield _event("response.function_call_arguments.delta", **place, delta=item["arguments"])
        yield _event("response.output_item.done", output_index=index, item=item)
    yield _event("response.completed", response=response)


def _messages(model: str, text: str, calls: list[Call]) -> dict:
    uses = [{"type": "tool_use", "id": call.id, "name": call.tool, "input": call.arguments} for call in calls]
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": uses or [{"type": "text", "text": text}],
        "stop_reason": "tool_use" if calls else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": INPUT_TOKENS - CACHED_TOKENS,
            "cache_read_input_tokens": CACHED_TOKENS,
            "cache_creation_input_tokens": 0,
            "output_tokens": OUTPUT_TOKENS,
        },
    }


def _messages_stream(response: dict) -> Iterator[str]:
    usage = response["usage"] | {"output_tokens": 1}
    yield _event("message_start", message=response | {"content": [], "stop_reason": None, "usage": usage})
    for index, block in enumerate(response["content"]):
        if block["type"] == "text":
            opening, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            opening = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield _event("content_block_start", index=index, content_block=opening)
        yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)
    ending = {"stop_reason": response["stop_reason"], "stop_sequence": None}
    yield _event("message_delta", delta=ending, usage={"output_tokens": OUTPUT_TOKENS})
    yield _event("message_stop")


def _gemini(model: str, text: str, calls: list[Call]) -> dict:
    """Its calls have no ids."""
    parts = [{"functionCall": {"name": call.tool, "args": call.arguments}} for call in calls] or [{"text": text}]
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP", "index": 0}],
        "usageMetadata": {
            "promptTokenCount": INPUT_TOKENS,
            "cachedContentTokenCount": CACHED_TOKENS,
            "candidatesTokenCount": OUTPUT_TOKENS,
            "totalTokenCount": INPUT_TOKENS + OUTPUT_TOKENS,
        },
        "modelVersion": model,
        "responseId": secrets.token_hex(12),
    }


def _completion(model: str, text: str, calls: list[Call]) -> dict:
    choice = {"index": 0, "text": text or "Searching.", "finish_reason": "stop", "logprobs": None}
    return _chat(model, text, []) | {"object": "text_completion", "choices": [choice]}


def _compaction(model: str, text: str, calls: list[Call]) -> dict:
    whole = _responses(model, "", [])
    output = [{"type": "compaction", "id": "cmp_1", "encrypted_content": secrets.token_hex(12)}]
    return {key: whole[key] for key in ("id", "created_at", "usage")} | {
        "object": "response.compaction",
        "output": output,
    }


def _one_event(response: dict) -> Iterator[str]:
    yield f"data: {json.dumps(response)}\r\n\r\n"


_OTHER_APIS = {
    "generateContent": (_gemini, None),
    "streamGenerateContent": (_gemini, _one_event),
    "/v1/completions": (_completion, _one_event),
    "/v1/responses/compact": (_compaction, None),
}
APIS = {
    "/v1/chat/completions": (_chat, _chat_stream),
    "/v1/responses": (_responses, _responses_stream),
    "/v1/messages": (_messages, _messages_stream),
}
