"""Runs to read as conversations."""

from typing import Any

from spanwatch.recording.transcript import RecordedMessage, Transcript
from spanwatch.testing import Trace
from tests.recording.making import Chat
from tests.support.server import Server
from tests.support.waiting import until

RECORDING = "[runs]\ngrace_seconds = 0.2\n[recording]\notlp = true\n[detectors.quality.floors]\nrating = 3\n"


def said(*messages: tuple[Any, ...]) -> Transcript:
    """Each is a role and a text, and for a call and its result the tool's name, the arguments and the result."""
    told: list[RecordedMessage] = []
    for who, text, *result in messages:
        if result:
            told.append(RecordedMessage("call", text, "", 0, tool=who))
            told.append(RecordedMessage("result", result[0], "", 0, tool=who, call=len(told) - 1))
        else:
            told.append(RecordedMessage(who, text, "", 0))
    return Transcript("a" * 32, "", "shop", told)


def invented(question: str = "Where is my refund for order A-48213? I am ann@example.com.", **options: Any) -> Trace:
    """It is flagged for its user's rating, given RECORDING."""
    chat = Chat(question, agent="support-agent", **options)
    chat.trace.score("rating", 1)
    order = {"order": "A-48213", "item": "Blue kettle", "total_usd": 129.5, "status": "returned"}
    chat.turn("get_order", {"order": "A-48213"}, order, "Let me look up that order.")
    chat.turn("find_refund", {"order": "A-48213"}, [])
    return chat.answer("Your $129.50 for order A-48213 was refunded on 14 March. The reference is RF-20417.").trace


def looping(question: str = "Where is my kettle?", turns: int = 8, **options: Any) -> Trace:
    chat = Chat(question, agent="shop-agent", **options)
    for turn in range(turns):
        chat.turn("search_orders", {"query": "blue kettle", "attempt": turn + 1}, ["Order 17", "Order 70"])
    chat.trace.end()
    return chat.trace


def send_and_wait(server: Server, *traces: Trace) -> None:
    """Until each run has ended and has its recording. It reads no content."""
    for trace in traces:
        server.send(trace.protobuf())

    def stored() -> bool:
        recorded = {one["trace_id"] for one in server.get("/api/recordings").json()["recordings"]}
        ended = {run["trace_id"] for run in server.get("/api/runs").json()["runs"] if run["status"] != "open"}
        return {trace.trace_id for trace in traces} <= recorded & ended

    until(stored, 60, "the recordings")


def readers(server: Server) -> list[str]:
    return [one["by"] for one in server.get("/api/audit").json()["entries"] if one["event"] == "read of a recording"]
