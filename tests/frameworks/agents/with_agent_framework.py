from agent_framework import Agent
from agent_framework.openai import OpenAIChatCompletionClient

from spanwatch.agent import hints


async def answer(prompt, search_orders):
    client = OpenAIChatCompletionClient(model="gpt-4o-mini")
    agent = Agent(client, tools=[search_orders], middleware=[hints.agent_framework()])
    return (await agent.run(prompt)).text
