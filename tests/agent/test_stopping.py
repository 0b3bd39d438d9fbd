"""What a kill does to a run on threads."""

import contextvars
import pickle
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace

from spanwatch.agent import RunKilled, connect, current_run
from spanwatch.agent.transport.signals import Signal
from tests.support.waiting import until


def test_a_kill_stops_the_next_model_call_and_is_acknowledged(watch, shop, stand_in):
    with pytest.raises(RunKilled, match="it repeats itself") as stop, watch.run("refund") as run:
        shop.turn()
        signal = stand_in.kill(run)
        with shop.model():
            pytest.fail("a model call started")

    assert (stop.value.detector, stop.value.trace_id, stop.value.signal_id) == ("loop", run.trace_id, signal["id"])
    assert pickle.loads(pickle.dumps(stop.value)).reason == "it repeats itself"
    assert watch.flush()
    assert [(r["signal_id"], r["status"]) for r in stand_in.receipts] == [(signal["id"], "stopped")]
    assert shop.open == {}
    assert shop.marked() == ["chat", "refund"]
    # The call that was never made is not counted.
    sent = [(span["spanwatch.kind"], span.get("spanwatch.killed", False)) for span in stand_in.spans()]
    assert sent == [("model", False), ("tool", False), ("workflow", True)]


@pytest.mark.parametrize(("detector", "words"), [("loop", "before it could finish"), ("budget", "usage limit")])
def test_the_message_is_fit_for_a_customer_and_the_traceback_has_the_reason(watch, stand_in, detector, words):
    with pytest.raises(RunKilled) as caught, watch.run() as run:
        stand_in.kill(run, detector=detector, reason="refund has cost $4.20")
        run.check()
    stop = caught.value
    assert words in stop.message and stop.reason == "refund has cost $4.20"
    for error in (stop, stop.__cause__):
        assert str(error) == stop.message and "$" not in repr(error)
        assert stop.reason in "".join(traceback.format_exception_only(error))


@pytest.mark.parametrize("swallowed", [Exception, BaseException])
def test_a_loop_that_swallows_errors_makes_no_more_calls(watch, shop, stand_in, swallowed):
    calls = []
    with pytest.raises(RunKilled), watch.run() as run:
        for turn in range(50):
            for call in (shop.model, shop.tool):
                try:
                    with call():
                        calls.append(turn)
                except swallowed:
                    pass
            if turn == 2:
                stand_in.kill(run)
    assert calls == [0, 0, 1, 1, 2, 2]
    assert shop.open == {}


@pytest.mark.parametrize(("name", "seen_before"), [("ask the oracle", True), ("chat", False)])
def test_a_call_that_gets_its_attributes_late_is_refused_too(watch, shop, stand_in, name, seen_before):
    def call():
        with shop.span(name) as span:
            span.set_attributes({"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o"})

    with pytest.raises(RunKilled), watch.run() as run:
        if seen_before:
            call()
            watch.flush()
        stand_in.kill(run)
        call()
    assert shop.marked() == [name, "run"]


def test_a_tool_in_flight_finishes_with_the_spans_inside_it(watch, shop, stand_in):
    done = []
    with pytest.raises(RunKilled), watch.run() as run:
        with shop.tool():
            stand_in.kill(run)
            with shop.span("SELECT orders"), shop.span("embed", {"gen_ai.operation.name": "embeddings"}):
                done.append("tool")
        with shop.span("rollback"):
            done.append("clean-up")
        with shop.tool("next"):
            done.append("next tool")
    assert done == ["tool", "clean-up"]
    assert shop.marked() == ["next", "run"]


def test_only_the_signalled_run_stops_even_within_one_trace(watch, shop, stand_in):
    runs, go = {}, threading.Event()

    def work(number):
        try:
            with watch.run() as runs[number]:
                go.wait()
                shop.turn()
        except RunKilled:
            return "killed"
        return "finished"

    with shop.span("POST /batch"), ThreadPoolExecutor(8) as pool:
        results = [pool.submit(contextvars.copy_context().run, work, number) for number in range(8)]
        until(lambda: len(runs) == 8)
        stand_in.kill(runs[3])
        go.set()
    assert len({run.trace_id for run in runs.values()}) == 1
    assert [result.result() for result in results] == ["finished"] * 3 + ["killed"] + ["finished"] * 4


def test_a_kill_with_no_run_id_covers_the_trace(watch, stand_in):
    with pytest.raises(RunKilled), watch.run() as run:
        stand_in.kill(run, run_id="")
        run.check()
        pytest.fail("check() let the run go on")


def test_a_thread_that_has_only_the_parent_span_stops_too(watch, shop, stand_in):
    def work(parent):
        with shop.model(context=parent):
            return "called"

    with pytest.raises(RunKilled), ThreadPoolExecutor(1) as pool, watch.run() as run:
        parent = trace.set_span_in_context(trace.get_current_span(), {})
        assert pool.submit(work, parent).result() == "called"
        stand_in.kill(run)
        pytest.fail(pool.submit(work, parent).result())


def test_a_frameworks_own_error_becomes_run_killed_but_an_interrupt_gets_through(watch, stand_in):
    with pytest.raises(RunKilled) as stop, watch.run() as run:
        stand_in.kill(run)
        raise RuntimeError("wrapped")
    assert isinstance(stop.value.__cause__, RuntimeError)

    with pytest.raises(KeyboardInterrupt), watch.run() as run:
        stand_in.kill(run)
        raise KeyboardInterrupt


def test_a_nested_block_is_part_of_the_run(watch, shop, stand_in):
    with pytest.raises(RunKilled), watch.run("outer") as run:
        with pytest.raises(RunKilled), watch.run("inner") as inner:
            assert inner is run is current_run()
            stand_in.kill(run)
            shop.turn()
        with watch.run("another"):
            pytest.fail("a sub-agent started")
    assert current_run() is None
    assert shop.open == {}


def test_a_run_can_be_tried_again_after_a_kill(watch, shop, stand_in):
    try:
        with watch.run() as first:
            stand_in.kill(first)
    except RunKilled:
        with watch.run() as second:
            shop.turn()
    assert first.trace_id != second.trace_id


def test_spans_that_a_framework_abandons_are_ended(watch, shop, stand_in):
    with pytest.raises(RunKilled), watch.run() as run:
        shop.tracer.start_span("cycle")
        stand_in.kill(run)
    assert shop.marked() == ["cycle", "run"]


def test_a_straggler_is_refused_after_the_block_but_a_finished_run_ignores_a_late_kill(watch, shop, stand_in):
    with watch.run() as finished:
        after_finished = contextvars.copy_context()
    stand_in.signal(finished)
    with pytest.raises(RunKilled), watch.run() as killed:
        after_killed = contextvars.copy_context()
        signal = stand_in.kill(killed)

    after_finished.run(shop.turn)
    with pytest.raises(BaseException, match="spanwatch killed this run"):
        after_killed.run(shop.turn)
    assert after_killed.run(watch.run()(lambda: current_run().run_id)) != killed.run_id
    watch.flush()
    assert [receipt["signal_id"] for receipt in stand_in.receipts] == [signal["id"]]


def test_a_hint_is_given_once_and_stops_nothing(watch, shop, stand_in):
    with watch.run() as run:
        assert run.hint() is None
        steer = stand_in.signal(run, "steer", hint="Try another way.")
        assert until(run.hint) == "Try another way."
        stand_in.write(steer)  # as after a reconnection
        with pytest.raises(RunKilled):  # signals come in order, so this one shows that the repeat has been heard
            contextvars.Context().run(watch.run()(lambda: stand_in.kill(current_run())))
        assert run.hint() is None
        shop.turn()


def test_on_kill_is_called_once_and_its_failure_is_only_logged(stand_in, shop, caplog):
    seen = []

    def hand_over(stop):
        seen.append(stop.trace_id)
        raise OSError("the ticket system is down")

    watch = connect(stand_in.url, service="shop-agent", provider=shop.provider, on_kill=hand_over)
    with pytest.raises(RunKilled), watch.run() as run, watch.run("inner"):
        stand_in.kill(run)
    assert seen == [run.trace_id]
    assert "the ticket system is down" in caplog.text


def test_a_signal_is_compared_with_its_own_run_and_not_with_all_that_are_open(watch, stand_in, monkeypatch):
    compared, covers = [], Signal.covers
    monkeypatch.setattr(Signal, "covers", lambda *args: compared.append(args) or covers(*args))
    others = [(contextvars.Context(), watch.run()) for _ in range(100)]
    for context, block in others:
        context.run(block.__enter__)
    with pytest.raises(RunKilled), watch.run() as run:
        stand_in.kill(run)
    for context, block in others:
        context.run(block.__exit__, None, None, None)
    assert {run_id for _, _, run_id in compared} == {run.run_id}
