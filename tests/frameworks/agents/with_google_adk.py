import litellm  # noqa: F401 (ADK would load it during the first model call, which takes seconds)
from google.adk.agents import LlmAgent
from google.adk.models.lite_llm import LiteLlm
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai.types import Content, Part

from spanwatch.agent import hints


def request(prompt):
    return {"user_id": "u", "session_id": "s", "new_message": Content(role="user", parts=[Part(text=prompt)])}


class Chat:
    def __init__(self):
        self.sessions = InMemorySessionService()

    def runner(self, search_orders):
        model = LiteLlm("openai/gpt-4o-mini")
        agent = LlmAgent(name="shop", model=model, tools=[search_orders], before_model_callback=hints.google_adk)
        return Runner(app_name="shop", agent=agent, session_service=self.sessions, auto_create_session=True)

    async def answer(self, prompt, search_orders):
        events = [event async for event in self.runner(search_orders).run_async(**request(prompt))]
        return events[-1].content.parts[0].text

    def answer_sync(self, prompt, search_orders):
        return list(self.runner(search_orders).run(**request(prompt)))[-1].content.parts[0].text

    async def answer_streamed(self, prompt, search_orders):
        async for event in self.runner(search_orders).run_async(**request(prompt)):
            yield event.content.parts[0].text
