"""What reading an answer adds to reading a model's span: `python -m benchmarks.answers`."""

import json
import random
from collections.abc import Callable
from time import process_time
from timeit import repeat
from unittest.mock import patch

from spanwatch.spans.messages import dialogue
from spanwatch.spans.messages.dialogue import read_dialogue

PLAIN = "Your order left the warehouse on Monday, and should be with you in 2 to 3 days. " * 5
CHINESE = "您的订单还没有发货。预计两到三天内送达。请耐心等待。" * 5
INVENTED = "I couldn't find it, but policy RF-20417 gives you 45 days, $12.95 and 75% off until 2026-12-03. " + PLAIN
MANY = " ".join(f"Order A-{7000 + number} cost ${number * 13.07:.2f} on May {number % 28 + 1}." for number in range(70))
MEGABYTE = 1_000_000


def numbers(size: int) -> str:
    draw = random.Random(1).randrange
    rows = (
        {"id": draw(10**6), "total": draw(10**5) / 100, "day": f"2025-0{draw(1, 10)}-{draw(10, 29)}"}
        for _ in range(size // 50)
    )
    return json.dumps(list(rows))[:size]


def prompt(earlier: str, result: str) -> list[dict[str, object]]:
    messages: list[dict[str, object]] = [{"role": "user", "content": "Where is order 48213?"}]
    for number, content in enumerate((earlier, result)):
        call = {"id": f"call_{number}", "function": {"name": f"search_{number}", "arguments": "{}"}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": content}]
    return messages


CASES = {
    "after good results": (prompt(PLAIN, PLAIN), PLAIN),
    "the same, in Chinese": (prompt(CHINESE, CHINESE), CHINESE),
    "after an empty result, 2 kB": (prompt(PLAIN * 5, "[]"), INVENTED),
    "1 MB of English": (prompt(PLAIN * (MEGABYTE // len(PLAIN)), "[]"), INVENTED),
    "1 MB of Chinese": (prompt(CHINESE * (MEGABYTE // len(CHINESE.encode())), "[]"), INVENTED),
    "1 MB of numbers": (prompt(numbers(MEGABYTE), "[]"), INVENTED),
    "the same, with 200 details": (prompt(numbers(MEGABYTE), "[]"), MANY),
}


def milliseconds(read: Callable[[], object]) -> float:
    return 1000 * min(repeat(read, timer=process_time, number=3, repeat=5)) / 3


def added(messages: object, answer: str) -> float:
    def read() -> object:
        return read_dialogue(messages, answer, turns=1)

    with patch.object(dialogue, "check_answer", lambda *_: None), patch.object(dialogue, "ending_of", lambda _: ""):
        unread = milliseconds(read)
    return milliseconds(read) - unread


def main() -> None:
    for name, (messages, answer) in CASES.items():
        check = read_dialogue(messages, answer, turns=1).answer
        print(f"{name:28} {added(messages, answer):7.3f} ms   unsupported: {check and check.unsupported}")


if __name__ == "__main__":
    main()
