"""The real LiteLLM proxy, recording."""

import json
import subprocess
from contextlib import closing

import pytest

from tests.frameworks.litellm_proxy import Proxy, Relay
from tests.frameworks.test_frameworks import environment
from tests.frameworks.test_litellm import AGENTS, ANSWER, key, script
from tests.recording.making import served_lines
from tests.support.provider import Provider
from tests.support.waiting import until

pytestmark = pytest.mark.slow

WAYS = [
    {"api": "chat", "model": "gpt"},
    {"api": "messages", "model": "claude", "stream": True},
    {"api": "responses", "model": "gpt", "chained": True},
]


def test_a_loop_is_recorded_in_each_api_and_a_busy_client_is_not(serve, tmp_path) -> None:
    server, python = serve(), environment("litellm_proxy")
    with closing(Relay(server.http)) as relay, Provider(script) as provider:
        variables = {"SPANWATCH_URL": relay.url, "SPANWATCH_RECORD": "true", "SPANWATCH_MASK_PATTERNS": '["CANARY"]'}
        with closing(Proxy(python, tmp_path, provider.url, "--num_workers", "2", env=variables, settings={})) as proxy:
            proxy.wait_ready(workers=2)
            agents = [{"urls": [proxy.url], "key": key("app")} | way for way in (*WAYS, {"pages": 9})]
            output = subprocess.check_output([python, AGENTS], input=json.dumps(agents), text=True, timeout=300)
            *loops, busy = json.loads(output)
            for loop in loops:
                expected = ["user", *["call", "result"] * len(loop["calls"])][:-1]  # the last result was refused

                def roles(trace_id: str = loop["trace_id"]) -> list[str]:
                    return [role for role, _ in served_lines(server, trace_id) if role not in ("system", "model")]

                until(lambda: len(roles()) >= len(expected), 30, "the recording")  # noqa: B023
                assert roles() == expected

    assert busy["answer"] == ANSWER
    assert [text for text in (b"kettle", b"CANARY", b"PAGE-") if text in relay.sent] == [b"kettle"]
