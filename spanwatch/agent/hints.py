"""Puts the current run's hints into its prompts. Each function is a hook for the framework that it is named after.

A hint goes last, which leaves the provider's cache of the prompt whole. Outside a run, a hook changes nothing.
"""

from dataclasses import replace
from typing import Any

from spanwatch.agent.run.run import current_run
from spanwatch.protocol.stamps import HINT_PREFIX


def _take() -> str | None:
    run = current_run()
    hint = run.hint() if run else None
    return hint and HINT_PREFIX + hint


def add(messages: list[Any]) -> list[Any]:
    """The messages for one request to chat completions, Responses or Anthropic's API."""
    hint = _take()
    return [*messages, {"role": "user", "content": hint}] if hint else messages


def _choose(model: Any, fallback: Any) -> Any:
    run = current_run()
    return fallback if fallback is not None and run and run.steered else model


def _for_langchain(messages: Any) -> Any:
    from langchain_core.messages import HumanMessage

    if not (hint := _take()):
        return messages
    if hasattr(messages, "to_messages"):  # what a prompt template gives
        messages = messages.to_messages()
    return [*([messages] if isinstance(messages, str) else messages), HumanMessage(hint)]


def langchain(fallback: Any = None) -> Any:
    """Middleware for `create_agent`. From its first hint on, a run calls the chat model `fallback`, if there is one."""
    from langchain.agents.middleware import AgentMiddleware

    class Hints(AgentMiddleware):  # type: ignore[misc]
        def wrap_model_call(self, request: Any, handler: Any) -> Any:
            messages = _for_langchain(request.messages)
            return handler(request.override(messages=messages, model=_choose(request.model, fallback)))

        async def awrap_model_call(self, request: Any, handler: Any) -> Any:
            return await self.wrap_model_call(request, handler)

    return Hints()


def langgraph(model: Any, fallback: Any = None) -> Any:
    """Stands in for `model` in a node of your own. Bind the tools to both models first."""
    from langchain_core.runnables import RunnableLambda

    # A function that returns a runnable has it called on the same input.
    return RunnableLambda(_for_langchain) | RunnableLambda(lambda _: _choose(model, fallback), name="choose_model")


def pydantic_ai() -> Any:
    """A capability."""
    from pydantic_ai.capabilities import Hooks
    from pydantic_ai.messages import ModelRequest

    async def advise(context: Any, request: Any) -> Any:
        hint = _take()
        if not hint:
            return request
        advice = ModelRequest.user_text_prompt(hint, instructions=request.messages[-1].instructions)
        return replace(request, messages=[*request.messages, advice])

    return Hooks(before_model_request=advise)


def openai_agents(call: Any) -> Any:
    """A `call_model_input_filter`."""
    return replace(call.model_data, input=add(call.model_data.input))


def strands() -> Any:
    """A plug-in."""
    from strands.vended_plugins.context_injector import ContextInjector

    return ContextInjector(lambda _: _take(), name="spanwatch", trigger="everyTurn")


def google_adk(callback_context: Any, llm_request: Any) -> None:
    """A `before_model_callback`."""
    from google.genai.types import Content, Part

    if hint := _take():
        llm_request.contents.append(Content(role="user", parts=[Part(text=hint)]))


def smolagents(step: Any) -> None:
    """One of the `step_callbacks`. The hint stays in the agent's memory, as part of what the step observed."""
    if not step.is_final_answer and (hint := _take()):
        step.observations = f"{step.observations or ''}\n{hint}"


def agent_framework() -> Any:
    """Middleware for Microsoft Agent Framework."""
    from agent_framework import Message, chat_middleware

    async def advise(context: Any, call_next: Any) -> None:
        if hint := _take():
            context.messages = [*context.messages, Message("user", [hint])]
        await call_next()

    return chat_middleware(advise)
