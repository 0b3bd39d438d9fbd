"""Plain agents on the openai and anthropic clients, which know nothing of spanwatch.

Standard input holds a list of each agent's options. The agents run side by side, and their outcomes are printed.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import cycle

import anthropic
import openai

MOST_CALLS = 30
SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}
ORDERS = [{"order": "A-17", "item": "CANARY kettle"}, {"order": "A-52", "item": "CANARY toaster"}]


@dataclass
class Agent:
    urls: list[str]  # it takes them in turn
    key: str
    api: str = "chat"
    model: str = "gpt"
    stream: bool = False
    pages: int = 0  # how many pages its search has; with none, the model searches for ever
    same_turns: int = 0  # its first results are those of an agent that loops
    keep_turns: int = 0  # it trims its history to so many turns
    chained: bool = False  # it leaves the history to the provider, through previous_response_id
    referring: bool = False  # it sends an item_reference for each of the model's calls, as the AI SDK does
    reminds: int = 0  # it adds a reminder in the user's name every so many turns
    follow_up: bool = False  # once it is stopped, its user writes again
    path: str = ""
    headers: dict = field(default_factory=dict)
    body: dict = field(default_factory=dict)

    def run(self) -> dict:
        self.opening, self.turns, self.previous = [{"role": "user", "content": "Where is my CANARY kettle?"}], [], None
        self.next_url = cycle(self.urls).__next__
        outcome = self.converse()
        if self.follow_up:
            self.turns.append([{"role": "user", "content": "Never mind."}])
            outcome["follow_up"] = self.converse()
        return outcome

    def converse(self) -> dict:
        calls, ids = [], []
        while len(calls) < MOST_CALLS:
            prompt = self.opening + [message for turn in self.turns[-self.keep_turns :] for message in turn]
            start = time.time()
            try:
                reply, call_id, text = getattr(self, self.api)(prompt)
            except (openai.APIStatusError, anthropic.APIStatusError) as error:
                tries = int(error.response.request.headers["x-stainless-retry-count"]) + 1
                trace_id = error.response.headers.get("x-spanwatch-trace-id")
                refusal = {"status": error.status_code, "body": error.response.json(), "tries": tries}
                return {"calls": calls, "ids": ids, "refusal": refusal, "trace_id": trace_id}
            calls.append(start)
            if call_id is None:
                return {"calls": calls, "ids": ids, "answer": text}
            ids.append(call_id)
            self.turns.append([*reply, self.result(call_id, self.search(len(calls)))])
            if self.reminds and len(calls) % self.reminds == 0:
                self.turns[-1].append({"role": "user", "content": "Keep your list up to date."})
        return {"calls": calls, "ids": ids}

    def search(self, turn: int) -> str:
        if not self.pages or turn <= self.same_turns:
            return json.dumps(ORDERS)
        return json.dumps([{"item": f"CANARY {turn}", "next": f"PAGE-{turn + 1}" if turn < self.pages else "LAST"}])

    def result(self, call_id: str, text: str) -> dict:
        return {
            "gemini": {
                "role": "user",
                "parts": [{"functionResponse": {"name": "search_orders", "response": {"result": text}}}],
            },
            "chat": {"role": "tool", "tool_call_id": call_id, "content": text},
            "responses": {"type": "function_call_output", "call_id": call_id, "output": text},
            "messages": {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": text}]},
        }[self.api]

    def client(self, kind, path=""):
        """A new connection each time, so that any worker may get the request."""
        return kind(base_url=self.next_url() + path, api_key=self.key, default_headers=self.headers)

    def chat(self, prompt):
        tools = [{"type": "function", "function": {"name": "search_orders", "parameters": SCHEMA}}]
        options = {"model": self.model, "messages": prompt, "tools": tools, "extra_body": self.body}
        with self.client(openai.OpenAI, "/v1") as client:
            if self.stream:
                with client.chat.completions.stream(**options) as stream:
                    message = stream.get_final_completion().choices[0].message
            else:
                message = client.chat.completions.create(**options).choices[0].message
        call_id = message.tool_calls[0].id if message.tool_calls else None
        return [message.model_dump(exclude_none=True)], call_id, message.content

    def responses(self, prompt):
        tools = [{"type": "function", "name": "search_orders", "parameters": SCHEMA}]
        options = {"model": self.model, "input": prompt, "tools": tools, "extra_body": self.body}
        if self.chained and self.previous:
            options |= {"input": prompt[-1:], "previous_response_id": self.previous}
        with self.client(openai.OpenAI, "/v1") as client:
            response = client.responses.create(**options, stream=self.stream)
            if self.stream:
                events = list(response)
                response = events[-1].response
                seen = {event.item.call_id for event in events if hasattr(getattr(event, "item", None), "call_id")}
                assert seen == {item.call_id for item in response.output if item.type == "function_call"}
            while response.status in ("queued", "in_progress"):
                with self.client(openai.OpenAI, "/v1") as poller:
                    response = poller.responses.retrieve(response.id)
            if response.background:
                client.responses.retrieve(response.id)  # it must count only once
        self.previous = response.id
        calls = [item for item in response.output if item.type == "function_call"]
        reply = [call.model_dump(exclude_none=True) for call in calls]
        if self.referring:
            reply = [{"type": "item_reference", "id": call.id} for call in calls]
        return reply, calls[0].call_id if calls else None, response.output_text

    def gemini(self, prompt):
        """The openai client only carries the request. It repeats no call's id, as most of Gemini's clients do not."""
        contents = [one if "parts" in one else {"role": "user", "parts": [{"text": one["content"]}]} for one in prompt]
        tools = [{"functionDeclarations": [{"name": "search_orders", "parameters": SCHEMA}]}]
        path = f"/models/{self.model}:{'streamGenerateContent?alt=sse' if self.stream else 'generateContent'}"
        with self.client(openai.OpenAI, "/v1beta") as client:
            text = client.post(path, cast_to=str, body={"contents": contents, "tools": tools})
        events = [line[5:] for line in text.splitlines() if line.startswith("data:")] if self.stream else [text]
        parts = [part for event in events for part in json.loads(event)["candidates"][0]["content"]["parts"]]
        call = parts[0].get("functionCall")
        return [{"role": "model", "parts": parts}], call and call["id"], parts[0].get("text")

    def once(self, prompt):
        """Posts `body` to `path`."""
        with self.client(openai.OpenAI) as client:
            return [], None, client.post(self.path, cast_to=str, body=self.body)

    def messages(self, prompt):
        tools = [{"name": "search_orders", "input_schema": SCHEMA}]
        options = {"model": self.model, "messages": prompt, "tools": tools, "max_tokens": 500, "extra_body": self.body}
        with self.client(anthropic.Anthropic) as client:
            if self.stream:
                with client.messages.stream(**options) as stream:
                    block = stream.get_final_message().content[-1]
            else:
                block = client.messages.create(**options).content[-1]
        reply = [{"role": "assistant", "content": [block.model_dump(exclude_none=True)]}]
        return (reply, block.id, None) if block.type == "tool_use" else (reply, None, block.text)


agents = [Agent(**options) for options in json.load(sys.stdin)]
with ThreadPoolExecutor(len(agents)) as pool:
    print(json.dumps(list(pool.map(Agent.run, agents))))
