from pydantic_ai import Agent, capture_run_messages
from pydantic_ai.models.openai import OpenAIChatModel

from spanwatch.agent import hints


def agent(search_orders):
    return Agent(OpenAIChatModel("gpt-4o-mini"), tools=[search_orders], capabilities=[hints.pydantic_ai()])


class Chat:
    """It keeps a turn's messages however the turn ends."""

    def __init__(self):
        self.messages = []

    async def answer(self, prompt, search_orders):
        history = self.messages
        with capture_run_messages() as self.messages:
            return (await agent(search_orders).run(prompt, message_history=history)).output

    def answer_sync(self, prompt, search_orders):
        history = self.messages
        with capture_run_messages() as self.messages:
            return agent(search_orders).run_sync(prompt, message_history=history).output

    async def answer_streamed(self, prompt, search_orders):
        history = self.messages
        with capture_run_messages() as self.messages:
            async with agent(search_orders).run_stream(prompt, message_history=history) as result:
                async for text in result.stream_text():
                    yield text
