from strands import Agent, tool
from strands.models.openai import OpenAIModel

from spanwatch.agent import hints


class Chat:
    """A Strands agent holds its conversation."""

    def __init__(self):
        self.kept = None

    def agent(self, search_orders):
        model = OpenAIModel(model_id="gpt-4o-mini")
        self.kept = self.kept or Agent(
            model=model, tools=[tool(search_orders)], plugins=[hints.strands()], callback_handler=None
        )
        return self.kept

    async def answer(self, prompt, search_orders):
        return str(await self.agent(search_orders).invoke_async(prompt)).strip()

    def answer_sync(self, prompt, search_orders):
        return str(self.agent(search_orders)(prompt)).strip()

    async def answer_streamed(self, prompt, search_orders):
        async for event in self.agent(search_orders).stream_async(prompt):
            yield event.get("data")
