"""The examples in the pages on Python agents, orders and the signal protocol."""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec

from spanwatch.control.records import Signal
from spanwatch.testing import Trace
from tests.docs import ROOT, blocks
from tests.support.programs import free_port, require
from tests.support.waiting import until

BEFORE = """
import contextvars
from opentelemetry import trace
from tests.agent.shop import Shop

shop = Shop()
shop.tracer = trace.get_tracer("shop")
answer_customer = shop.keep_going
open_ticket = print
"""
AFTER = """
with shop.span("invoke_agent shop"):
    try:
        with watch.run():
            contextvars.Context().run(sub_agent, headers_for_sub_agent())
    except RunKilled:
        pass
"""


def test_the_python_examples(serve):
    server = serve()
    parts = ("set-up", "what-a-kill-does", "sub-agents", "through-kafka")
    code = "\n".join(block for part in parts for block in blocks(f"guides/connect/python.md#{part}", "python"))
    code = code.replace("http://127.0.0.1:4318", server.url).replace("127.0.0.1:9092", f"127.0.0.1:{free_port()}")
    done = subprocess.run([sys.executable, "-c", BEFORE + code + AFTER], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    stopped, *tickets = done.stdout.splitlines()
    assert stopped.startswith("Stopped by loop: ")
    assert len(tickets) == 2 and all(
        " was stopped: " in ticket for ticket in tickets
    )  # the sub-agent's and its caller's


def test_the_commands_and_the_protocol(serve):
    require("curl")
    server, trace = serve(), Trace("shop-agent").turn("search", {"query": "kettle"}, "found")
    server.send(trace.protobuf())

    def shell(script: str, **variables: str) -> str:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        known = {"PATH": path, "SPANWATCH_URL": server.url, "SERVER": server.url, "TRACE_ID": trace.trace_id}
        return subprocess.check_output(["sh", "-ec", script], env=os.environ | known | variables, text=True)

    [commands] = blocks("guides/kills.md", "sh")
    assert "checking the new thresholds" in shell(commands)

    poll, receipt = blocks("guides/connect/protocol.md", "sh")
    signal = json.loads(shell(poll))
    shown = blocks("guides/connect/protocol.md", "json")[0]
    assert msgspec.json.decode(shown, type=Signal) and json.loads(shown).keys() <= signal.keys()
    assert (signal["action"], signal["detector"]) == ("kill", "operator")
    shell(receipt, SIGNAL_ID=signal["id"])
    until(lambda: "stopped" in [kill["status"] for kill in server.get("/api/review").json()["kills"]])
