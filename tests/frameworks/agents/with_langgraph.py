from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

from spanwatch.agent import hints

CONFIG = {"recursion_limit": 100, "configurable": {"thread_id": "chat-81"}}


class Chat:
    def __init__(self):
        self.saver = InMemorySaver()

    def agent(self, search_orders):
        model = ChatOpenAI(model="gpt-4o-mini", use_responses_api=False)
        stronger = ChatOpenAI(model="gpt-4o", use_responses_api=False)
        return create_agent(model, [search_orders], checkpointer=self.saver, middleware=[hints.langchain(stronger)])

    async def answer(self, prompt, search_orders):
        state = await self.agent(search_orders).ainvoke({"messages": [("user", prompt)]}, CONFIG)
        return state["messages"][-1].content

    def answer_sync(self, prompt, search_orders):
        return self.agent(search_orders).invoke({"messages": [("user", prompt)]}, CONFIG)["messages"][-1].content

    async def answer_streamed(self, prompt, search_orders):
        chunks = self.agent(search_orders).astream({"messages": [("user", prompt)]}, CONFIG, stream_mode="messages")
        async for message, _ in chunks:
            yield message.content
