"""A real FastAPI application under uvicorn."""

import asyncio
import json
import socket
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection, IncompleteRead
from urllib.error import HTTPError

import pytest
import uvicorn
from fastapi import BackgroundTasks, FastAPI
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic_ai import Agent
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from spanwatch.agent import Budget, RunKilled, WatchMiddleware, connect, current_run
from spanwatch.agent.transport.signals import STOPPED_MESSAGE
from tests.docs import blocks
from tests.frameworks.stopping import stored_run
from tests.support.model import ANSWER, LOOP_CALLS, Model
from tests.support.waiting import until

ERROR = json.dumps({"error": {"type": "run_killed", "message": STOPPED_MESSAGE}})
SSE = "text/event-stream"
SSE_ERROR = f"event: error\ndata: {ERROR}\n\n"


@pytest.fixture
def host():
    """Serves an application, and returns its address."""
    with ExitStack() as stack:

        def start(app) -> str:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            stack.callback(thread.join, 30)
            stack.callback(setattr, server, "should_exit", True)
            until(lambda: server.started)
            return f"http://127.0.0.1:{listener.getsockname()[1]}"

        yield start


def fetch(url: str, body: bytes | None = None, **headers: str) -> tuple[int, str]:
    request = urllib.request.Request(url, body, headers | {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


def application(watch, cover: str, endpoint) -> FastAPI:
    app = FastAPI()
    app.get("/")(watch.run()(endpoint) if "decorator" in cover else endpoint)
    if "other middleware" in cover:
        app.middleware("http")(lambda request, call_next: call_next(request))
    if "middleware" in cover:
        app.add_middleware(WatchMiddleware, run=lambda request: watch.run("chat"))
    return app


@pytest.mark.parametrize("cover", ["middleware", "decorator"])
def test_a_looping_stream_is_stopped_and_told_while_15_healthy_ones_finish(plain_server, shop, host, cover, caplog):
    server, traces = plain_server, {}
    watch = connect(server.url, service="shop-agent", provider=shop.provider)
    loop_told = threading.Event()

    async def search_orders(query: str) -> str:
        while query == "last" and not loop_told.is_set():
            await asyncio.sleep(0.05)
        return f"Order 1042 matches {query}. " + "It was paid for by card, and has left the warehouse. " * 6

    async def events(task):
        traces[task] = current_run().trace_id
        async with agent.run_stream_events(task) as stream:
            async for event in stream:
                yield f"data: {event.result.output if event.event_kind == 'agent_run_result' else event.event_kind}\n\n"

    async def chat(task: str):
        return StreamingResponse(events(task), media_type=SSE)

    with Model() as model, ThreadPoolExecutor(16) as clients:
        provider = OpenAIProvider(base_url=f"{model.url}/v1", api_key="none")
        agent = Agent(OpenAIChatModel("gpt-4o-mini", provider=provider), tools=[search_orders])
        agent.instrument = InstrumentationSettings(tracer_provider=shop.provider)
        url = host(application(watch, cover, chat))
        assert watch.ready(30)
        healthy = [clients.submit(fetch, f"{url}/?task=TASK-healthy-{number}") for number in range(15)]
        until(lambda: len(traces) == 15)
        status, looped = fetch(f"{url}/?task=TASK-loop-1")
        loop_told.set()
        assert all(answer.result()[1].endswith(f"data: {ANSWER}\n\n") for answer in healthy)
    assert status == 200 and "function_tool_result" in looped and looped.endswith("\n\n" + SSE_ERROR)
    assert len(model.calls["TASK-loop-1"]) < LOOP_CALLS / 2
    assert stored_run(server, traces["TASK-loop-1"])["run"]["tool_errors"] == 0
    until(lambda: shop.open == {})
    assert [record.getMessage() for record in caplog.records] == []


@pytest.fixture
def looping(shop, stand_in):
    """Makes an endpoint that sends one chunk, and is killed in the middle of the next model call."""

    def make(media_type: str | None, chunk: str, asynchronous: bool = True):
        def chunks():
            yield chunk
            while True:
                with shop.model():
                    stand_in.kill(current_run())

        async def async_chunks():
            yield chunk
            with shop.model():
                stand_in.signal(current_run())
                await asyncio.Future()

        async def async_endpoint():
            return StreamingResponse(async_chunks(), media_type=media_type)

        return async_endpoint if asynchronous else lambda: StreamingResponse(chunks(), media_type=media_type)

    return make


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("cover", ["decorator", "middleware", "decorator and middleware", "other middleware"])
def test_a_kill_in_mid_stream_is_told_once(watch, shop, host, looping, caplog, cover, asynchronous):
    url = host(application(watch, cover, looping(SSE, "data: one\n\n", asynchronous)))
    assert fetch(url) == (200, "data: one\n\n" + SSE_ERROR)
    until(lambda: shop.open == {})
    assert [record.getMessage() for record in caplog.records] == []


@pytest.mark.parametrize("cover", ["decorator", "middleware"])
@pytest.mark.parametrize(
    ("media_type", "notice"),
    [
        (SSE, "\n\n" + SSE_ERROR),
        ("application/x-ndjson", f"\n{ERROR}\n"),
        ("text/plain", f"\n\n{STOPPED_MESSAGE}\n"),
        (None, f"\n\n{STOPPED_MESSAGE}\n"),
        ("application/json", None),
    ],
)
def test_the_notice_suits_the_format_or_the_response_is_broken_off(watch, host, looping, cover, media_type, notice):
    url = host(application(watch, cover, looping(media_type, "你好")))
    if notice:
        assert fetch(url) == (200, "你好" + notice)
    else:
        with pytest.raises(IncompleteRead):
            fetch(url)


@pytest.mark.parametrize("place", ["added", "around the application", "with a decorator"])
def test_a_kill_before_the_response_is_a_400(watch, shop, stand_in, host, place):
    def chat():
        stand_in.kill(current_run())
        shop.turn()

    cover = {"added": "middleware", "around the application": "decorator"}.get(place, "decorator and middleware")
    app = application(watch, cover, chat)
    if place == "around the application":
        app = WatchMiddleware(app, lambda request: watch.run())
    assert fetch(host(app)) == (400, ERROR)


def test_the_applications_own_answer_to_a_kill_stands(watch, stand_in, host):
    app = application(watch, "decorator and middleware", lambda: stand_in.kill(current_run()))
    app.exception_handler(RunKilled)(lambda request, stop: JSONResponse("请稍后再试", 409))
    assert fetch(host(app)) == (409, '"请稍后再试"')


def test_a_stream_with_no_spans_is_stopped(watch, stand_in, host):
    async def ticks():
        yield "tick"
        stand_in.signal(current_run())
        while True:
            await asyncio.sleep(0.01)
            yield "."

    status, text = fetch(host(application(watch, "middleware", lambda: StreamingResponse(ticks()))))
    assert status == 200 and text.endswith(STOPPED_MESSAGE + "\n")


def test_a_kill_in_a_background_task_leaves_the_response_alone(watch, shop, stand_in, host, caplog):
    def chat(later: BackgroundTasks):
        later.add_task(lambda: (stand_in.kill(current_run()), shop.turn()))
        return "accepted"

    assert fetch(host(application(watch, "middleware", chat))) == (200, '"accepted"')
    until(lambda: shop.marked() == ["chat", "chat"])
    assert caplog.records == []


@pytest.mark.parametrize("cover", ["decorator", "middleware"])
def test_a_client_that_hangs_up_ends_the_run(watch, shop, host, cover):
    def ticks():
        while True:
            time.sleep(0.01)
            yield "tick"

    url = host(application(watch, cover, lambda: StreamingResponse(ticks())))
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("GET", "/")
        with connection.getresponse() as response:
            assert response.read(4) == b"tick" and shop.open
    until(lambda: shop.open == {})
    assert shop.marked() == []


def test_a_run_is_described_from_the_request_whose_body_the_application_still_gets(watch, stand_in, host):
    async def describe(request):
        if request.path == "/chat":
            session = (await request.json()).get("session")
            tenant, user = request.headers.get("x-tenant"), request.query.get("user")
            return watch.run("chat", session=session, user=user, tenant=tenant, budget=Budget(usd=0.5))
        return None

    def echo(body: dict):
        return [len(body["text"]), current_run() is not None]

    app = FastAPI()
    app.post("/chat")(echo)
    app.post("/other")(echo)
    app.add_middleware(WatchMiddleware, run=describe)
    url, body = host(app), json.dumps({"session": "chat-81", "text": "x" * 300_000}).encode()
    assert fetch(f"{url}/other", body) == (200, "[300000,false]")
    assert fetch(f"{url}/chat?user=%E6%9D%8E", body, **{"X-Tenant": "acme"}) == (200, "[300000,true]")
    [root] = until(stand_in.spans)
    assert [root[f"spanwatch.dimension.{key}"] for key in ("session", "user", "tenant")] == ["chat-81", "李", "acme"]
    assert root["spanwatch.budget.usd"] == 0.5
    assert fetch(f"{url}/chat", b"{not JSON")[0] == 422


def test_the_manuals_examples(watch, shop, stand_in, host):
    async def tokens(question):
        yield question
        with shop.model():
            stand_in.signal(current_run())
            await asyncio.Future()

    endpoint, middleware, generator = blocks("guides/connect/python.md#streamed-answers", "python")
    [shown] = blocks("guides/connect/python.md#streamed-answers", "text")
    for example in (endpoint, middleware):
        page = {"watch": watch, "tokens": tokens, "app": FastAPI()}
        exec(example, page)
        assert fetch(host(page["app"]) + "/chat", b'{"question": "Where is"}') == (200, shown + "\n")
    printed = []
    exec(generator, page | {"print": printed.append})
    assert printed == ["Where is my kettle?", STOPPED_MESSAGE]
