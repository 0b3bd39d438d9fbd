"""Runs one framework's agent through each way of being stopped, and prints what happened as JSON.

Usage: drive.py MODULE SET_UP_CODE CONNECT_OPTIONS SERVER_URL WAY... It runs in the framework's own environment.
Each way calls the function of the module that `WAYS` names, if it has it. A module that saves history has a class
`Chat` with those methods instead, and each of its stopped runs is followed by another turn.
"""

import asyncio
import importlib
import json
import os
import sys
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor

from spanwatch.agent import Budget, RunKilled, connect, current_run

module, set_up, options, server, *ways = sys.argv[1:]
watch = connect(service="shop-agent", **json.loads(options))
exec(set_up, {})
framework = importlib.import_module(module)
runs, reports = {}, {}  # by task, such as "loop-async"
started_tools, finished_tools = defaultdict(list), defaultdict(list)  # their queries, by task
WAYS = {"async": "answer", "sync": "answer_sync", "streamed": "answer_streamed"}
SECONDS = {"slow": 0.2, "slower": 0.5}  # that these searches go on for after the kill
DETAILS = "It holds one blue kettle, was paid for by card, and left the warehouse by road. " * 4


class Witness(SpanProcessor):
    """Sees spans as the user's other exporters would."""

    def __init__(self):
        self.open, self.ended = {}, {}

    def on_start(self, span, parent_context=None):
        task = task_of(f"{span.context.trace_id:032x}")
        self.open[span.context.span_id] = task, span.name
        if task.startswith("among") and not runs[task].killed and "search_orders" in span.name:
            kill(task)  # one of the parallel tools is starting, and the others have yet to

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
    started_tools[task].append(query)
    if query == "last":  # holds the healthy run open until the one beside it has been stopped
        until(lambda: task.replace("healthy", "loop") in reports)
    if query == "slow" and not runs[task].killed:
        deadline = time.monotonic() + 2  # for the tools beside it to start, unless they are run one at a time
        until(lambda: task.startswith("slow") or len(started_tools[task]) == 3 or time.monotonic() > deadline)
        kill(task)
    if query in SECONDS:
        until(lambda: runs[task].killed)
        time.sleep(SECONDS[query])
    return task, query


def finish(task, query):
    finished_tools[task].append(query)
    return f"Order 1042 matches {query}. {DETAILS}"


def block(task):
    return watch.run(task, budget=Budget(tokens=1200) if task.startswith("budget") else None)


async def search_orders(query: str) -> str:
    """Search the orders."""
    return finish(*await asyncio.to_thread(search, query))


async def answer(task, chat):
    async with block(task) as runs[task]:
        return await chat.answer(f"TASK-{task}", search_orders)


async def answer_streamed(task, chat):
    @block(task)
    async def chunks():
        runs[task] = current_run()
        async for chunk in chat.answer_streamed(f"TASK-{task}", search_orders):
            yield chunk

    text = None
    async for chunk in chunks():
        text = chunk or text
        await asyncio.sleep(0.01)  # a kill may come while the reader is busy
    return text


async def answer_sync(task, chat):
    def search_orders(query: str) -> str:
        """Search the orders."""
        return finish(*search(query))

    def on_a_thread():
        with block(task) as runs[task]:
            return chat.answer_sync(f"TASK-{task}", search_orders)

    return await asyncio.to_thread(on_a_thread)


async def turn(task, chat, way):
    try:
        report = {"answer": await globals()[WAYS[way]](task, chat)}
    except RunKilled as stop:
        report = {"killed_by": stop.detector, "signal_id": stop.signal_id}
    except Exception as error:
        report = {"error": repr(error)}
    reports[task] = report | {"trace_id": runs[task].trace_id}


async def perform(task):
    chat = framework.Chat() if hasattr(framework, "Chat") else framework
    script, way = task.split("-")
    await turn(task, chat, way)
    if chat is not framework and runs[task].killed:
        await turn(f"next-{script}_{way}", chat, way)


def kill_once_hanging(task):
    until(lambda: model_calls(task))
    kill(task)


async def main():
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32))  # the tools wait for each other
    for way in ways:
        if not hasattr(getattr(framework, "Chat", framework), WAYS[way]):
            continue
        scripts = ["slow", "between", "budget"] + (["together", "among"] if hasattr(framework, "Chat") else [])
        await asyncio.gather(*(perform(f"{script}-{way}") for script in scripts))
        await asyncio.gather(perform(f"loop-{way}"), perform(f"healthy-{way}"))
        if way != "sync":
            async with asyncio.timeout(60):
                await asyncio.gather(perform(f"hang-{way}"), asyncio.to_thread(kill_once_hanging, f"hang-{way}"))


witness = Witness()
trace.get_tracer_provider().add_span_processor(witness)
watch.ready(30)
asyncio.run(main())
tools = {"started_tools": started_tools, "finished_tools": finished_tools}
print(json.dumps({"runs": reports, "ended": witness.ended, "open": list(witness.open.values()), **tools}))
