"""Kills hand-built graphs that are run in several ways, and asserts that each thread takes its next turn.

Usage: langgraph_shapes.py SET_UP_CODE SERVER_URL. It runs in LangGraph's environment.
"""

import asyncio
import itertools
import operator
import sys
from typing import Annotated, TypedDict

from spanwatch.agent import RunKilled, connect, current_run, hints
from spanwatch.agent.transport.signals import Signal

watch = connect(sys.argv[2], service="shop-agent")
exec(sys.argv[1], {})
with watch.run():  # a program may import LangGraph only once it is in its block
    from langchain_core.messages import HumanMessage
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import END, START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    from langgraph.types import interrupt

numbers = itertools.count()
searched = []
kill_at = None


def reach(place):
    if place == kill_at:
        run = current_run()
        run.hear(Signal("by-hand", "kill", run.trace_id))
    elif (place, kill_at) == ("tool", "nowhere"):
        run = current_run()
        run.hear(Signal("a-hint", "steer", run.trace_id, hint="Try another way."))


def search_orders(query: str) -> str:
    """Search the orders."""
    searched.append(query)
    reach("tool")
    return f"found {query}"


usual, stronger = (
    ChatOpenAI(model=name, use_responses_api=False).bind_tools([search_orders]) for name in ("gpt-4o-mini", "gpt-4o")
)
model = hints.langgraph(usual, stronger)


def build(state=MessagesState, key="messages", whole=False, approval=False, checkpointer=None):
    def ask(values):
        return {key: [*(values[key] if whole else []), model.invoke(values[key])]}

    def after_model(values):
        reach("router")
        return "approve" if values[key][-1].tool_calls else END

    def approve(values):
        reach("approval")
        if approval and searched == []:
            interrupt("May it search?")

    def tools(values):
        return {key: [*(values[key] if whole else []), *ToolNode([search_orders]).invoke(values[key])]}

    graph = StateGraph(state).add_node(ask).add_node(approve).add_node(tools)
    graph.add_edge(START, "ask").add_edge("approve", "tools")
    graph.add_conditional_edges("ask", after_model).add_conditional_edges("tools", lambda values: "ask")
    return graph.compile(checkpointer)


class Added(TypedDict):
    history: Annotated[list, operator.add]


class Overwritten(TypedDict):
    messages: list


def with_own_memory(saver):
    """A sub-agent that keeps its conversation, out of its caller's sight."""
    inner = build(checkpointer=True)

    def delegate(values):
        return {"messages": inner.invoke({"messages": values["messages"][-1:]})["messages"][-1:]}

    return StateGraph(MessagesState).add_node(delegate).add_edge(START, "delegate").compile(saver)


def as_subgraph(saver):
    return StateGraph(MessagesState).add_node("inner", build()).add_edge(START, "inner").compile(saver)


async def invoked(graph, turn, config):
    with watch.run():
        graph.invoke(turn, config)


async def saved_at_exit(graph, turn, config):
    with watch.run():
        graph.invoke(turn, config, durability="exit")


async def stream_kept(graph, turn, config):
    with watch.run() as run:
        stream = graph.stream(turn, config)
        for _ in stream:
            run.check()


async def awaited(graph, turn, config):
    async with watch.run():
        await graph.ainvoke(turn, config)


async def async_stream_kept(graph, turn, config):
    async with watch.run() as run:
        stream = graph.astream(turn, config)
        async for _ in stream:
            run.check()


async def events(graph, turn, config):
    async with watch.run():
        async for _ in graph.astream_events(turn, config, version="v2"):
            pass


async def check(graph, way, place, key="messages", whole=False, keeps_results=True):
    global kill_at
    number = next(numbers)
    print(number, way.__name__, place, flush=True)
    config = {"configurable": {"thread_id": number}}
    kill_at = place
    searched.clear()
    try:
        await way(graph, {key: [HumanMessage(f"TASK-between-{number}")]}, config)
        raise AssertionError("it was not killed")
    except RunKilled:
        kill_at = None
    assert searched == (["kettle"] if place == "tool" else [])

    async def messages():  # on a thread, where either kind of checkpointer may be used
        return (await asyncio.to_thread(graph.get_state, config)).values[key]

    saved = await messages()
    if place == "tool" and keeps_results:
        assert saved[-1].content == "found kettle", saved[-1]
    searched[:] = ["approved"]
    await way(graph, {key: [*(saved if whole else []), HumanMessage(f"TASK-next-{number}")]}, config)
    assert searched == ["approved", "teapot"]
    assert (await messages())[-1].content == "The kettle ships on Tuesday."


async def main():
    with SqliteSaver.from_conn_string(":memory:") as saver:
        for way, place in itertools.product((invoked, saved_at_exit, stream_kept), ("router", "approval", "tool")):
            await check(build(checkpointer=saver), way, place)
        await check(build(approval=True, checkpointer=saver), invoked, "approval")
        await check(build(Added, "history", checkpointer=saver), invoked, "approval", "history")
        await check(build(Overwritten, whole=True, checkpointer=saver), invoked, "approval", whole=True)
        for nested, place in itertools.product((with_own_memory, as_subgraph), ("approval", "tool")):
            await check(nested(saver), invoked, place, keeps_results=False)

        # A thread that waits for a person, in a run that nobody killed, is left as it is.
        graph, config = build(approval=True, checkpointer=saver), {"configurable": {"thread_id": "waiting"}}
        searched.clear()
        await invoked(graph, {"messages": [HumanMessage("TASK-between-waiting")]}, config)
        assert graph.get_state(config).next == ("approve",)

    async with AsyncSqliteSaver.from_conn_string(":memory:") as saver:
        for way, place in itertools.product((awaited, async_stream_kept, events), ("router", "approval", "tool")):
            await check(build(checkpointer=saver), way, place)

    global kill_at
    kill_at = "nowhere"  # the run gets a hint instead
    for way in (invoked, awaited):
        await way(build(), {"messages": [HumanMessage(f"TASK-between-{way.__name__}")]}, {})


asyncio.run(main())
