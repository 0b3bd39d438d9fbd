"""A run whose model spans hold the whole conversation so far."""

import json

from spanwatch.testing import Trace


class Talk:
    def __init__(self, question="Can I get a refund?", history=()):
        self.trace = Trace()
        self.messages = [*history, {"role": "user", "content": question}]

    def reply(self, message, finish, **options):
        message = {"role": "assistant", **message}
        attributes = {
            "gen_ai.input.messages": json.dumps(self.messages),
            "gen_ai.output.messages": json.dumps([message]),
        }
        self.trace.model(finish=finish, attributes=attributes, **options)
        self.messages.append(message)
        return self

    def asks(self, tool, finish="tool_calls"):
        call = {"id": f"call_{len(self.messages)}", "function": {"name": tool, "arguments": "{}"}}
        return self.reply({"tool_calls": [call]}, finish)

    def calls(self, tool, result, failed=False):
        text = result if isinstance(result, str) else json.dumps(result)
        self.asks(tool).trace.tool(tool, {}, text, failed=failed)
        self.messages.append(
            {"role": "tool", "tool_call_id": self.messages[-1]["tool_calls"][0]["id"], "content": text}
        )
        return self

    def says(self, text, finish="stop"):
        return self.reply({"content": text}, finish)

    def hears(self, text):
        self.messages.append({"role": "user", "content": text})
        return self

    def end(self, **options):
        return self.trace.end(**options)
