"""Runs one framework's agent through each way of being stopped, and prints what happened as JSON.

Usage: drive.py MODULE SET_UP_CODE CONNECT_OPTIONS SERVER_URL WAY... It runs in the framework's own environment.
The way "async" calls the module's `answer`, and "sync" its `answer_sync`, if it has them.
"""

import asyncio
import importlib
import json
import os
import sys
import time
import urllib.request

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor

from spanwatch.agent import RunKilled, connect, current_run

module, set_up, options, server, *ways = sys.argv[1:]
watch = connect(service="shop-agent", **json.loads(options))
exec(set_up, {})
framework = importlib.import_module(module)
runs, reports, finished_tools = {}, {}, []  # by task, such as "loop-async"


class Witness(SpanProcessor):
    """Sees spans as the user's other exporters would."""

    def __init__(self):
        self.open, self.ended = {}, {}

    def on_start(self, span, parent_context=None):
        self.open[span.context.span_id] = task_of(f"{span.context.trace_id:032x}"), span.name

    def on_end(self, span):
        self.open.pop(span.context.span_id, None)
        trace_id = f"{span.context.trace_id:032x}"
        killed = span.attributes.get("spanwatch.killed", False)
        self.ended[f"{span.context.span_id:016x}"] = {
            "trace_id": trace_id,
            "end": span.end_time / 1e9,
            "killed": killed,
        }
        task = task_of(trace_id)
        if task.startswith("between") and not runs[task].killed and model_calls(task):
            kill(task)  # the model has answered, and its tool has yet to start


def task_of(trace_id):
    return next((task for task, run in list(runs.items()) if run.trace_id == trace_id), "")


def model_calls(task):
    return json.load(urllib.request.urlopen(f"{os.environ['MODEL_URL']}/TASK-{task}"))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def kill(task):
    order = json.dumps({"verb": "kill", "author": "test", "reason": "by hand", "trace_id": runs[task].trace_id})
    request = urllib.request.Request(f"{server}/api/commands", order.encode(), {"Content-Type": "application/json"})
    urllib.request.urlopen(request).close()
    until(lambda: runs[task].killed)


def search(query):
    task = task_of(current_run().trace_id)
    if query == "last":  # holds the healthy run open until the one beside it has been stopped
        until(lambda: task.replace("healthy", "loop") in reports)
    if query == "slow" and not runs[task].killed:
        kill(task)
        time.sleep(0.2)
    return task, f"Order 1042 matches {query}, and has been paid for."


def finish(task, result):
    finished_tools.append(task)
    return result


async def answer(task):
    async def search_orders(query: str) -> str:
        """Search the orders."""
        return finish(*await asyncio.to_thread(search, query))

    async with watch.run(task) as runs[task]:
        return await framework.answer(f"TASK-{task}", search_orders)


def answer_sync(task):
    def search_orders(query: str) -> str:
        """Search the orders."""
        return finish(*search(query))

    with watch.run(task) as runs[task]:
        return framework.answer_sync(f"TASK-{task}", search_orders)


async def perform(task):
    try:
        report = {"answer": await (answer(task) if task.endswith("-async") else asyncio.to_thread(answer_sync, task))}
    except RunKilled as stop:
        report = {"killed_by": stop.detector, "signal_id": stop.signal_id}
    reports[task] = report | {"trace_id": runs[task].trace_id}


def kill_once_hanging(task):
    until(lambda: model_calls(task))
    kill(task)


async def main():
    for way in ways:
        if not hasattr(framework, "answer" if way == "async" else "answer_sync"):
            continue
        await asyncio.gather(perform(f"slow-{way}"), perform(f"between-{way}"))
        await asyncio.gather(perform(f"loop-{way}"), perform(f"healthy-{way}"))
        if way == "async":
            async with asyncio.timeout(60):
                await asyncio.gather(perform("hang-async"), asyncio.to_thread(kill_once_hanging, "hang-async"))


witness = Witness()
trace.get_tracer_provider().add_span_processor(witness)
watch.ready(30)
asyncio.run(main())
seen = {"runs": reports, "finished_tools": finished_tools, "ended": witness.ended, "open": list(witness.open.values())}
print(json.dumps(seen))
