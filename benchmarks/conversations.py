"""The CPU time to fold, trace and render recordings up to the largest size: `python -m benchmarks.conversations`."""

import json
import random
import time
from collections.abc import Callable

from spanwatch.recording.transcript import RecordedMessage, Transcript
from spanwatch.transcripts.conversation import converse
from spanwatch.web.console.conversation import render_conversation

chance = random.Random(1)


def rows(count: int) -> str:
    return json.dumps([{"id": chance.randrange(10**6), "price": chance.randrange(999)} for _ in range(count)])


def chinese(length: int) -> str:
    return "".join(chr(chance.randrange(0x4E00, 0x5000)) for _ in range(length))


def run(turns: int, tool: Callable[[int], str], result: Callable[[], str]) -> Transcript:
    messages = [RecordedMessage("user", "What does it cost?", "", 0)]
    for turn in range(turns):
        messages.append(RecordedMessage("call", f'{{"page": {turn}}}', "", 0, tool=tool(turn)))
        messages.append(RecordedMessage("result", result(), "", 0, tool=tool(turn), call=len(messages) - 1))
    answer = " ".join(f"Item RF-{chance.randrange(10**6)} costs ${chance.randrange(999)}." for _ in range(10))
    return Transcript("0" * 32, "", "shop", [*messages, RecordedMessage("model", answer, "", 0)])


PAGE = chinese(9000)
SHAPES = {
    "20 turns": lambda: [run(20, str, lambda: rows(20))],
    "a loop of 5,000 turns": lambda: [run(5000, lambda _: "search", lambda: "none")],
    "5,000 different turns": lambda: [run(5000, str, lambda: rows(3))],
    "200 results of 20 KB": lambda: [run(200, str, lambda: rows(650))],
    "200 similar Chinese pages": lambda: [run(200, lambda _: "read", lambda: chinese(3) + PAGE + chinese(5))],
    "a session of 200 runs": lambda: [run(20, str, lambda: rows(20)) for _ in range(200)],
}

if __name__ == "__main__":
    render_conversation(converse(SHAPES["20 turns"]()), [], "m", "abridged")  # templates and patterns are compiled
    for name, make in SHAPES.items():
        transcripts, began = make(), time.process_time()
        page = render_conversation(converse(transcripts), [], "m", "abridged")
        print(f"{name:28} {time.process_time() - began:6.2f} s  {len(page.encode()) / 1000:6,.0f} KB of HTML")
