import litellm  # noqa: F401 (ADK would load it during the first model call, which takes seconds)
from google.adk.agents import LlmAgent
from google.adk.models.lite_llm import LiteLlm
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai.types import Content, Part
from opentelemetry.instrumentation.threading import ThreadingInstrumentor


def runner(search_orders):
    agent = LlmAgent(name="shop", model=LiteLlm("openai/gpt-4o-mini"), tools=[search_orders])
    return Runner(app_name="shop", agent=agent, session_service=InMemorySessionService(), auto_create_session=True)


def request(prompt):
    return {"user_id": "u", "session_id": "s", "new_message": Content(role="user", parts=[Part(text=prompt)])}


async def answer(prompt, search_orders):
    events = [event async for event in runner(search_orders).run_async(**request(prompt))]
    return events[-1].content.parts[0].text


def answer_sync(prompt, search_orders):
    if not ThreadingInstrumentor().is_instrumented_by_opentelemetry:
        ThreadingInstrumentor().instrument()  # Runner.run starts a thread, and gives it no context
    return list(runner(search_orders).run(**request(prompt)))[-1].content.parts[0].text
