from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

LIMIT = {"recursion_limit": 100}


def agent(search_orders):
    return create_agent(ChatOpenAI(model="gpt-4o-mini", use_responses_api=False), [search_orders])


async def answer(prompt, search_orders):
    return (await agent(search_orders).ainvoke({"messages": [("user", prompt)]}, LIMIT))["messages"][-1].content


def answer_sync(prompt, search_orders):
    return agent(search_orders).invoke({"messages": [("user", prompt)]}, LIMIT)["messages"][-1].content
