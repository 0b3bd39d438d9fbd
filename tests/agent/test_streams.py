"""The decorator on generators, and on functions that return them."""

import asyncio
import contextvars
import inspect
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace

from spanwatch.agent import RunKilled, current_run
from spanwatch.doctor import diagnose
from spanwatch.intake.otlp import Intake
from spanwatch.prices import Prices
from tests.agent.test_asyncio import run_for_a_while

own = contextvars.ContextVar("own", default="the reader's")


@pytest.fixture(autouse=True)
def nothing_is_logged(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call")] == []


def outside_any_run():
    return current_run() is None and not trace.get_current_span().is_recording() and own.get() == "the reader's"


def on_a_new_thread(function, *arguments):
    """As Starlette reads a generator: on any thread, with a new copy of the context each time."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, function, *arguments).result()


@pytest.mark.parametrize("returned", [False, True])
@pytest.mark.parametrize("call", [lambda function, stream: function(stream), on_a_new_thread])
def test_a_generators_reader_gets_run_killed_and_none_of_its_context(watch, shop, stand_in, call, returned):
    closed = []

    def answer():
        own.set("the generator's")
        try:
            with shop.span("invoke_agent shop", {"gen_ai.operation.name": "invoke_agent"}):
                while True:
                    shop.turn()
                    yield current_run()
        finally:
            closed.append(own.get())

    decorated = watch.run("answer")((lambda: answer()) if returned else answer)
    assert inspect.isgeneratorfunction(decorated) != returned
    stream = decorated()
    assert outside_any_run()
    run = call(next, stream)
    assert call(next, stream) is run and outside_any_run()
    stand_in.kill(run)
    with pytest.raises(RunKilled):
        call(next, stream)
    assert closed == ["the generator's"] and shop.open == {} and outside_any_run()
    assert [span.name for span in shop.ended] == ["chat", "search"] * 2 + ["invoke_agent shop", "answer"]
    assert {span.attributes["spanwatch.run.id"] for span in shop.ended} == {run.run_id}


def test_send_throw_and_return_get_through(watch):
    @watch.run()
    def echo():
        try:
            yield (yield "ready")
        except ValueError:
            yield "caught"
        return "done"

    stream = echo()
    assert [next(stream), stream.send("hello"), stream.throw(ValueError())] == ["ready", "hello", "caught"]
    with pytest.raises(StopIteration, match="done"):
        next(stream)


def test_asend_and_athrow_get_through(watch, shop):
    @watch.run()
    async def echo():
        try:
            yield (yield "ready")
        except ValueError:
            yield "caught"
        raise OSError("its own")

    async def main():
        stream = echo()
        assert await anext(stream) == "ready"
        assert [await stream.asend("hello"), await stream.athrow(ValueError())] == ["hello", "caught"]
        await anext(stream)

    with pytest.raises(OSError, match="its own"):
        run_for_a_while(main)
    assert [span.attributes["error.type"] for span in shop.ended] == ["OSError"]


@pytest.mark.parametrize("killed", [False, True])
def test_closing_early_ends_the_run_and_raises_nothing(watch, shop, stand_in, killed):
    @watch.run()
    def tokens():
        with shop.model():
            yield from itertools.repeat(current_run())

    stream = tokens()
    run = next(stream)
    if killed:
        stand_in.kill(run)
    on_a_new_thread(stream.close)
    assert not run.open and shop.open == {}


@pytest.mark.parametrize("ending", ["closed", "dropped", "kept until the loop ends", "cancelled"])
def test_an_async_generator_that_is_not_read_to_its_end(watch, shop, ending):
    kept = []

    @watch.run()
    async def tokens():
        with shop.model():
            yield "one"
            await asyncio.Future()

    async def main():
        kept.append(tokens())
        await anext(kept[0])
        if ending == "closed":
            await kept[0].aclose()
        elif ending == "dropped":
            kept.clear()
            await asyncio.sleep(0.01)
        elif ending == "cancelled":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(kept[0]), 0.01)

    run_for_a_while(main)
    assert [span.name for span in shop.ended] == ["chat", "tokens"]


def test_a_returned_stream_that_is_never_read_ends_its_run(watch, shop):
    stream = watch.run("answer")(lambda: (token for token in "ab"))()
    assert list(shop.open.values()) == ["answer"]
    del stream
    assert shop.open == {}


@pytest.mark.parametrize("new_tasks", [False, True])
@pytest.mark.parametrize("arrives", ["while the reader works", "while the model does"])
def test_a_kill_cancels_the_model_call_and_never_the_reader(watch, shop, stand_in, arrives, new_tasks):
    unwound = []

    async def model():
        try:
            with shop.model():
                yield current_run()
                if arrives == "while the model does":
                    stand_in.signal(current_run())
                await asyncio.Future()
        finally:
            unwound.append(own.get())

    @watch.run()
    async def answer():
        own.set("the generator's")
        async for token in model():
            yield token

    async def main():
        stream = answer()
        read = (lambda: asyncio.ensure_future(anext(stream))) if new_tasks else (lambda: anext(stream))
        run = await read()
        assert outside_any_run()
        if arrives == "while the reader works":
            await asyncio.to_thread(stand_in.kill, run)
            await asyncio.sleep(0.02)
        with pytest.raises(RunKilled):
            await read()
        assert unwound == ["the generator's"]
        await asyncio.sleep(0.01)
        return asyncio.current_task().cancelling()

    assert run_for_a_while(main) == 0
    assert shop.marked() == ["chat", "answer"]


def test_a_tool_that_reports_its_progress_finishes_unseen(watch, shop, stand_in):
    done = []

    @watch.run()
    def answer():
        with shop.tool():
            yield current_run()
            yield "half way"
            done.append("tool")
        yield "the tool is done"
        done.append("what follows")

    stream = answer()
    stand_in.kill(next(stream))
    with pytest.raises(RunKilled):
        next(stream)
    assert done == ["tool"]


@pytest.mark.parametrize("in_a_model_call", [False, True])
def test_a_stream_that_never_waits_or_starts_a_call_stops_too(watch, shop, stand_in, in_a_model_call):
    @watch.run()
    async def endless():
        with shop.model() if in_a_model_call else shop.span("render"):
            while True:
                yield current_run()

    async def main():
        async for run in endless():
            assert not run.killed
            stand_in.kill(run)

    with pytest.raises(RunKilled):
        run_for_a_while(main)
    assert shop.open == {}


def test_streams_that_are_read_in_turn_are_separate_runs_unless_inside_one(watch, stand_in):
    @watch.run()
    def runs():
        while True:
            yield current_run()

    first, second = runs(), runs()
    stand_in.kill(next(first))
    assert not next(second).killed
    with watch.run() as outer:
        assert next(runs()) is outer


@pytest.mark.parametrize("keeps_context", [False, True])
def test_calls_after_the_block_are_reported_once(watch, shop, stand_in, caplog, keeps_context):
    def problems():
        assert watch.flush()
        [agent] = diagnose(Intake().protobuf(b"".join(stand_in.bodies), None).steps, [], Prices(), {})
        return [problem.code for problem in agent.problems]

    with watch.run():
        shop.turn()
    assert "calls_after_block" not in problems()
    for earlier in range(2):
        with watch.run():
            shop.turn()
            context = contextvars.copy_context() if keeps_context else contextvars.Context()
        context.run(lambda: shop.tracer.start_span("GET /healthz").end())
        assert len(caplog.records) == earlier
        context.run(shop.turn)
    [record] = caplog.records
    assert "the model call 'chat' started after a watch.run() block had ended" in record.getMessage()
    assert "calls_after_block" in problems()
    caplog.clear()
