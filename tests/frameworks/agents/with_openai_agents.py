from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, SQLiteSession, function_tool
from openai import AsyncOpenAI

from spanwatch.agent import hints


def agent(search_orders):
    model = OpenAIChatCompletionsModel("gpt-4o-mini", AsyncOpenAI())
    return Agent(name="shop", model=model, tools=[function_tool(search_orders)])


class Chat:
    def __init__(self):
        config = RunConfig(call_model_input_filter=hints.openai_agents)
        self.options = {"session": SQLiteSession("chat-81"), "max_turns": 100, "run_config": config}

    async def answer(self, prompt, search_orders):
        return (await Runner.run(agent(search_orders), prompt, **self.options)).final_output

    def answer_sync(self, prompt, search_orders):
        return Runner.run_sync(agent(search_orders), prompt, **self.options).final_output

    async def answer_streamed(self, prompt, search_orders):
        result = Runner.run_streamed(agent(search_orders), prompt, **self.options)
        async for event in result.stream_events():
            yield event.type
        yield result.final_output
