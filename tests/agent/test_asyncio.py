"""What a kill does to a run under asyncio."""

import asyncio

import pytest

from spanwatch.agent import RunKilled, connect, current_run


def run_for_a_while(main):
    async def bounded():
        async with asyncio.timeout(30):
            return await main()

    return asyncio.run(bounded())


@pytest.fixture
def kill(stand_in):
    return lambda: asyncio.to_thread(stand_in.kill, current_run())


@pytest.fixture
def hang(shop, stand_in):
    async def model_call_that_is_killed():
        with shop.model():
            stand_in.signal(current_run())
            await asyncio.Future()

    return model_call_that_is_killed


def test_a_model_call_in_flight_is_cancelled_and_the_task_lives_on(watch, shop, hang):
    async def main():
        with pytest.raises(RunKilled):
            async with watch.run():
                await hang()
        await asyncio.sleep(0.01)
        return asyncio.current_task().cancelling()

    assert run_for_a_while(main) == 0
    assert shop.marked() == ["chat", "run"]


def test_a_loop_started_inside_a_plain_block_is_cancelled_too(watch, hang):
    with pytest.raises(RunKilled) as stop, watch.run():
        run_for_a_while(hang)
    assert isinstance(stop.value.__cause__, asyncio.CancelledError)


def test_a_sub_agents_model_call_is_cancelled_inside_its_tool(watch, shop, hang):
    @watch.run()
    async def agent():
        with shop.tool("researcher"):
            await asyncio.create_task(watch.run("researcher")(hang)())

    with pytest.raises(RunKilled):
        run_for_a_while(agent)
    assert shop.open == {}


async def in_a_group(*work):
    async with asyncio.TaskGroup() as group:
        for one in work:
            group.create_task(one)


@pytest.mark.parametrize("together", [asyncio.gather, in_a_group])
def test_a_tool_finishes_while_the_model_call_beside_it_is_cancelled(watch, shop, hang, together):
    events = []

    async def model():
        try:
            await hang()
        finally:
            events.append("model cancelled")

    async def tool():
        with shop.tool():
            while not events:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.05)
            events.append("tool finished")

    async def main():
        with pytest.raises(RunKilled):
            async with watch.run():
                await together(tool(), model())
        events.append("block left")
        return asyncio.current_task().cancelling()

    assert run_for_a_while(main) == 0
    assert events == ["model cancelled", "tool finished", "block left"]
    assert shop.marked() == ["chat", "run"]


def test_a_model_call_is_cancelled_without_waiting_for_the_framework_to_pass_that_on(watch, shop, hang):
    calls = []

    @watch.run()
    async def agent():
        calls.append(asyncio.create_task(hang()))
        await asyncio.shield(calls[0])

    async def main():
        with pytest.raises(RunKilled):
            await agent()
        return calls[0].cancelled()

    assert run_for_a_while(main)


def test_only_the_signalled_task_stops(watch, shop, hang):
    stopped = asyncio.Event()

    @watch.run()
    async def healthy():
        with shop.model():
            await stopped.wait()
        shop.turn()
        return "finished"

    async def looping():
        with pytest.raises(RunKilled):
            await watch.run()(hang)()
        stopped.set()

    assert run_for_a_while(lambda: asyncio.gather(healthy(), looping(), healthy())) == ["finished", None, "finished"]


def test_a_loop_that_swallows_cancellation_makes_no_more_calls(watch, shop, hang):
    calls = []

    @watch.run()
    async def stubborn():
        for turn in range(20):
            try:
                with shop.span("turn"):
                    await hang() if turn == 0 else shop.turn()
                    calls.append(turn)
            except BaseException:
                await asyncio.sleep(0)

    with pytest.raises(RunKilled):
        run_for_a_while(stubborn)
    assert calls == []


def test_a_run_that_waits_for_ever_on_a_refused_background_task_is_cancelled(watch, shop, kill):
    """As the OpenAI Agents SDK's streams do when their first span is refused."""

    async def produce(events):
        shop.turn()
        events.put_nowait("done")

    @watch.run()
    async def agent():
        await kill()
        events = asyncio.Queue()
        producer = asyncio.create_task(produce(events))
        await events.get()
        await producer

    with pytest.raises(RunKilled):
        run_for_a_while(agent)


def test_a_slow_clean_up_after_a_refusal_is_not_cancelled(watch, shop, kill, monkeypatch):
    monkeypatch.setattr("spanwatch.agent.run.run.UNWINDING_PATIENCE", 0.01)
    done = []

    async def work():
        shop.turn()

    @watch.run()
    async def agent():
        await kill()
        try:
            await in_a_group(work())
        finally:
            await asyncio.sleep(0.1)
            done.append("clean-up")

    with pytest.raises(RunKilled):
        run_for_a_while(agent)
    assert done == ["clean-up"]


def test_a_span_that_a_callback_opened_for_a_cancelled_step_is_not_waited_for(watch, shop, kill):
    tracer = shop.provider.get_tracer("openinference.instrumentation.langchain")

    @watch.run()
    async def agent():
        with tracer.start_as_current_span("tools"):
            await asyncio.to_thread(tracer.start_span, "search_orders")
            await kill()

    with pytest.raises(RunKilled):
        run_for_a_while(agent)
    assert shop.open == {}


def test_someone_elses_cancellation_gets_through(watch, shop, kill):
    async def main():
        async with asyncio.timeout(None) as limit, watch.run():
            with shop.tool():
                await kill()
                limit.reschedule(0)
                await asyncio.Future()

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert shop.open == {}


def test_an_async_on_kill_is_awaited(stand_in, shop, kill):
    seen = []

    async def hand_over(stop):
        await asyncio.sleep(0)
        seen.append(stop.reason)

    watch = connect(stand_in.url, service="shop-agent", provider=shop.provider, on_kill=hand_over)

    @watch.run()
    async def agent():
        await kill()

    with pytest.raises(RunKilled):
        run_for_a_while(agent)
    with pytest.raises(RunKilled), watch.run() as run:
        stand_in.kill(run)
    assert seen == ["it repeats itself"] * 2
