"""A bug of ours in reading one span costs that span, however it arrives. It stops no server and leaks no content."""

import pytest

from spanwatch.testing import Trace
from tests.support.samples import export, looping, produce
from tests.support.waiting import until

# Loaded as a detector's module, which is the way to get code into a server.
BUGS = """
from spanwatch.detectors import Detector
from spanwatch.spans.reader import Reader

read, resource = Reader.read, Reader.resource


def faulty_read(self, *span):
    step = read(self, *span)
    if step.name == "raises":
        raise ZeroDivisionError("a secret")
    step.name = {"object": object(), "surrogate": "\\ud800", "huge": "x" * 2**21}.get(step.name, step.name)
    return step


def faulty_resource(self, *given):
    origin = resource(self, *given)
    if origin[0] == "cursed":
        raise ZeroDivisionError("a secret")
    return origin


Reader.read, Reader.resource = faulty_read, faulty_resource


class Idle(Detector):
    def on_step(self, run, step):
        pass
"""


@pytest.mark.parametrize("host", ["embedded", "kafka"])
def test_a_readers_bug_costs_only_the_span_that_trips_it(host, serve, prefix, tmp_path, request):
    (tmp_path / "bugs.py").write_text(BUGS)
    flags = ["--kafka", request.getfixturevalue("kafka")] if host == "kafka" else []
    server = serve("--detector", "bugs:Idle", *flags)
    ways = {"http": server.send, "grpc": lambda data: export(server.grpc, data)}
    bugs = ["raises", "object", "surrogate"]
    if flags:
        ways["kafka"] = lambda data: produce(flags[1], f"{prefix}.in", [data])
        bugs.append("huge")

    cursed = Trace("cursed").model().protobuf()
    answer = server.request("POST", "/v1/traces", cursed, {"Content-Type": "application/x-protobuf"})
    assert answer.status == 400
    assert b"a fault in spanwatch itself: ZeroDivisionError at bugs.py:" in answer.body
    if flags:
        ways["kafka"](cursed)

    for send in ways.values():
        for bug in bugs:
            neighbour = looping()
            send(Trace().tool(bug).protobuf() + neighbour.protobuf())
            assert server.signal(neighbour.trace_id, 60, "kill")

    expected = len(ways) * len(bugs) + 1 + bool(flags)
    until(lambda: len(server.get("/api/dead-letters").json()) == expected)
    assert all("a fault in spanwatch itself" in each["reason"] for each in server.get("/api/dead-letters").json())
    assert server.stop() == 0
    assert "a secret" not in server.log.read_text()
