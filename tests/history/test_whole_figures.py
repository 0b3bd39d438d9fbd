"""A figure covers every call, or shows that it does not."""

import pytest

from spanwatch.history.views import costs, health
from spanwatch.history.views.listing import find_runs
from spanwatch.history.views.query import CostQuery, RunQuery, Window
from spanwatch.testing import Trace
from spanwatch.web.console.rendering import templates
from tests.history.making import NOW, replayed

EVER = Window(since="all")
NO_USAGE = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o"}


@pytest.fixture
def history_of(new_history):
    def make(trace: Trace):
        history = new_history()
        history.write(summaries=replayed(trace.end()))
        return history.read()

    return make


def test_percentiles_cover_the_summed_calls_of_a_long_run(history_of):
    trace = Trace("shop", start=NOW - 60_000)
    for number in range(5000):
        seconds = 20 if 200 <= number < 800 else 1
        trace.span("chat", NO_USAGE | {"gen_ai.response.time_to_first_chunk": seconds / 2}, seconds=seconds)
    with history_of(trace) as db:
        [model] = health.calls(db, EVER)
    assert (model.seconds.p50, model.seconds.p95) == pytest.approx((1, 20), rel=0.05)
    assert model.first_token_seconds.p95 == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize("by", ["agent", "model", "tool", "cause", "step", "user"])
def test_the_calls_column_adds_up(history_of, by):
    trace = Trace("shop", start=NOW - 100).turn("search").turn("fetch")
    trace.span("embed", {"gen_ai.operation.name": "embeddings", "gen_ai.usage.input_tokens": 9})
    with history_of(trace.span("find", {"gen_ai.operation.name": "retrieval"}).answer()) as db:
        table = costs.breakdown(db, CostQuery(by=by, since="all"))
    assert table.total.calls == sum(row.calls for row in table.rows) >= 4


def test_a_cost_that_leaves_calls_out_is_shown_as_a_lower_bound(history_of):
    trace = Trace("shop", start=NOW - 100).model("in-house").span("chat", NO_USAGE).span("chat", NO_USAGE, failed=True)
    trace.span("chat", NO_USAGE | {"spanwatch.killed": True})
    with history_of(trace.answer()) as db:
        [run], [agent] = find_runs(db, RunQuery()).runs, health.agents(db, EVER, {})
        table = costs.breakdown(db, CostQuery(by="model", since="all"))
    assert (run.unpriced_calls, run.uncounted_calls) == (1, 1)
    assert agent.unpriced_calls == table.total.unpriced_calls == sum(row.unpriced_calls for row in table.rows) == 2
    tables = templates.get_template("tables.html").module
    runs = templates.get_template("parts.html").module.runs([run], "")
    for shown in (runs, tables.agent(agent), tables.costs(table), tables.cost_figures(table.total)):
        assert "≥$0.0" in shown
