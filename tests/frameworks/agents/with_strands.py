from strands import Agent, tool
from strands.models.openai import OpenAIModel


def agent(search_orders):
    return Agent(model=OpenAIModel(model_id="gpt-4o-mini"), tools=[tool(search_orders)], callback_handler=None)


async def answer(prompt, search_orders):
    return str(await agent(search_orders).invoke_async(prompt)).strip()


def answer_sync(prompt, search_orders):
    return str(agent(search_orders)(prompt)).strip()
