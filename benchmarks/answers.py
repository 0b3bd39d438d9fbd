"""What the answer check adds to reading a model's span: `python -m benchmarks.answers`."""

import json
from functools import partial
from unittest.mock import patch

from benchmarks.messages import SPANS, call, microseconds, prompt, request
from spanwatch.intake.otlp import Intake
from spanwatch.spans.messages.dialogue import ModelOutput

PLAIN = "Your order left the warehouse on Monday, and should be with you in 2 to 3 days. " * 5
NEGATIVE = "Your order has not left the warehouse yet. " + PLAIN
CHINESE = "您的订单还没有发货。预计两到三天内送达。请耐心等待。" * 5
INVENTED = "I couldn't find the order, but policy RF-20417 gives you 45 days and $12.95. " + PLAIN


def after_nothing(turns: int) -> str:
    result = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "call_-1", "response": "[]"}]}
    return json.dumps([*json.loads(prompt(turns)), call(-1), result])


CASES = {
    "a good result, 2 kB": (prompt(1), PLAIN),
    "a good result, 100 kB": (prompt(97), PLAIN),
    "no results in the prompt": (prompt(0), PLAIN),
    "the same, with a 'not'": (prompt(0), NEGATIVE),
    "the same, in Chinese": (prompt(0), CHINESE),
    "an empty result, 2 kB": (after_nothing(1), INVENTED),
    "an empty result, 100 kB": (after_nothing(97), INVENTED),
}


def main() -> None:
    for name, (messages, answer) in CASES.items():
        read = partial(Intake().protobuf, request(messages, True, {"role": "assistant", "content": answer}), 1.0)
        checked = microseconds(read) / SPANS
        with patch.object(ModelOutput, "check", lambda *_: None):
            unchecked = microseconds(read) / SPANS
        print(f"{name:26} {checked:6.0f} µs a span, of which the check takes {checked - unchecked:.1f}")


if __name__ == "__main__":
    main()
