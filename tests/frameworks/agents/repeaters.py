"""OpenAI Agents SDK agents that repeat themselves, side by side. Prints how each run ended, as JSON.

Usage: repeaters.py SET_UP_CODE SERVER_URL TASK... A task is a tool's name and how often to call it, such as move:40.
"""

import asyncio
import json
import sys
import uuid

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
from openai import AsyncOpenAI

from spanwatch.agent import RunKilled, connect

set_up, url, *tasks = sys.argv[1:]
watch = connect(url, service="repeater")
exec(set_up, {})
model = OpenAIChatCompletionsModel("gpt-4o-mini", AsyncOpenAI())


@function_tool
def check_export() -> str:
    return json.dumps({"code": 0, "data": {"状态": "正在处理"}}, ensure_ascii=False)


@function_tool
def pop_job() -> str:
    return json.dumps({"job_id": str(uuid.uuid4()), "type": "resize"})


@function_tool
def move() -> str:
    return "ok"


@function_tool
def search_orders() -> list[str]:
    return ["order 4: red kettle", "order 9: blue mug"]


worker = Agent(name="worker", model=model, tools=[check_export, pop_job, move, search_orders])
billing = Agent(name="billing", model=model, instructions="You answer questions on bills.")
shipping = Agent(name="shipping", model=model, instructions="You answer questions on parcels.", handoffs=[billing])
billing.handoffs.append(shipping)


async def perform(task):
    try:
        async with watch.run(task):
            result = await Runner.run(billing if task.startswith("handoff") else worker, task, max_turns=200)
    except RunKilled as stop:
        return {"killed_by": stop.detector, "signal_id": stop.signal_id, "reason": stop.reason}
    return {"answer": result.final_output}


async def main():
    assert watch.ready(60)
    print(json.dumps(await asyncio.gather(*map(perform, tasks))))


asyncio.run(main())
