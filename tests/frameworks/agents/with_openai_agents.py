from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
from openai import AsyncOpenAI


def agent(search_orders):
    model = OpenAIChatCompletionsModel("gpt-4o-mini", AsyncOpenAI())
    return Agent(name="shop", model=model, tools=[function_tool(search_orders)])


async def answer(prompt, search_orders):
    return (await Runner.run(agent(search_orders), prompt, max_turns=100)).final_output


def answer_sync(prompt, search_orders):
    return Runner.run_sync(agent(search_orders), prompt, max_turns=100).final_output
