"""Agents may use up their share of the server's open files, and no more."""

import http.client
import resource
from contextlib import ExitStack, closing

from websockets.exceptions import InvalidStatus

from spanwatch.testing import Trace
from tests.agent.test_stream import stream
from tests.support import server as support

SOFT, HARD = 64, 200


def test_the_soft_limit_is_raised_and_room_is_kept_for_probes_and_operators(serve, monkeypatch):
    limited = ["sh", "-c", f'ulimit -Sn {SOFT}; ulimit -Hn {HARD}; exec "$@"', "sh"]
    with monkeypatch.context() as patch:
        patch.setattr(support, "SPANWATCH", [*limited, *support.SPANWATCH])
        server = serve()
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (HARD, HARD)

    with ExitStack() as connections:
        agents, refusals = [], []
        for _ in range(HARD):
            try:
                agents.append(connections.enter_context(stream(server)))
            except InvalidStatus as refused:
                refusals.append(refused.response)
        assert SOFT < len(agents) < HARD
        assert all(each.status_code == 503 and b"limit on open files" in each.body for each in refusals)

        trace = Trace("shop").turn("find", {}, "ok")
        agents[0].signals(hold=[trace.trace_id])
        for _ in range(HARD):  # exporters that would keep their connections
            exporter = connections.enter_context(closing(http.client.HTTPConnection(server.http, timeout=30)))
            exporter.request("POST", "/v1/traces", trace.protobuf(), {"Content-Type": "application/x-protobuf"})
            with exporter.getresponse() as answer:
                assert answer.status == 200

        assert [server.get(path).status for path in ("/healthz", "/readyz", "/metrics", "/api/runs")] == [200] * 4
        assert server.cli("kill", "--agent", "shop", "--reason", "all stop").returncode == 0
        assert [signal["reason"] for signal in agents[0].signals()] == ["all stop"]
    assert "limit on open files" in server.log.read_text()
