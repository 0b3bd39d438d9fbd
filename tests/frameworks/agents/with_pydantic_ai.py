from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel


def agent(search_orders):
    return Agent(OpenAIChatModel("gpt-4o-mini"), tools=[search_orders])


async def answer(prompt, search_orders):
    return (await agent(search_orders).run(prompt)).output


def answer_sync(prompt, search_orders):
    return agent(search_orders).run_sync(prompt).output
