import random

import pytest
from prometheus_client import REGISTRY

from spanwatch.common.errors import UserError
from spanwatch.detectors.builtin.cost_spike import LARGEST_WINDOW, LASTING, CostBaseline, CostSpike, RecentCosts
from spanwatch.detectors.plugin import Plugin
from spanwatch.testing import Simulation, Trace


def run(tokens, model="gpt-4o", **options):
    return Trace(**options).answer(model, input_tokens=tokens).end()


def ordinary(runs, scale=1, **options):
    rng = random.Random(runs)
    return [run(scale * rng.randrange(1000, 2000), **options) for _ in range(runs)]


def warm(runs=120, **options):
    simulation = Simulation(CostSpike)
    simulation.play(*ordinary(runs, **options))
    simulation.wait(10)
    return simulation


def actions(findings):
    return [finding.action for finding in findings if finding.scope == "run"]


def test_ordinary_spread_notifies_nobody():
    assert "notify" not in actions(warm(600).findings)


def test_a_run_is_recorded_above_p99_and_notifies_above_the_multiple_while_it_is_going():
    simulation, trace = warm(), Trace()
    found = [actions(simulation.play(trace.model(input_tokens=1400))) for _ in range(7)]
    assert found == [[], ["record"], [], [], ["notify"], [], []]
    assert "it has made 5 calls" in simulation.findings[-1].summary


def test_it_names_the_call_that_drove_the_cost():
    trace = Trace().model(input_tokens=500).model("o1", input_tokens=20_000)
    [finding] = warm().play(trace)
    assert "one call to o1 took $0.30" in finding.summary
    assert finding.span_ids == [trace.spans[1].span_id]


def test_it_names_the_result_that_drove_the_cost():
    trace = Trace().turn("read_file", {"path": "big.log"}, "line\n" * 20_000).model(input_tokens=26_000)
    [finding] = warm().play(trace)
    assert "read_file returned" in finding.summary
    assert (finding.tool, finding.span_ids) == ("read_file", [trace.spans[1].span_id])


def test_tokens_stand_in_for_a_missing_price():
    simulation = warm(model="our-own-model")
    assert simulation.play(run(1500, "our-own-model")) == []
    [finding] = simulation.play(run(50_000, "our-own-model"))
    assert (finding.action, finding.evidence["tokens"]) == ("notify", 50_050)


def test_many_cheap_tokens_are_no_spike():
    assert warm().play(run(15_000, "gpt-4o-mini")) == []


def test_each_agent_and_task_type_has_its_own_baseline():
    simulation = warm(dimensions={"task_type": "chat"})
    assert simulation.play(run(50_000, dimensions={"task_type": "research"})) == []
    assert simulation.play(run(50_000, agent="other", dimensions={"task_type": "chat"})) == []
    assert actions(simulation.play(run(50_000, dimensions={"task_type": "chat"}))) == ["notify"]


def test_it_warms_up_in_sight_and_judges_nothing_until_then():
    simulation = warm(50, agent="newcomer")
    [note] = simulation.findings
    assert (note.action, note.scope, note.summary[:10]) == ("record", "fleet", "Warming up")
    assert REGISTRY.get_sample_value("spanwatch_cost_baseline_warmth", {"agent": "newcomer", "task_type": ""}) == 0.5
    assert simulation.play(run(900_000, agent="newcomer")) == []
    later = simulation.play(*ordinary(60, agent="newcomer"))
    assert [finding.resolved for finding in later if finding.scope == "fleet"] == [True]


def test_outliers_do_not_poison_the_baseline():
    simulation = warm()
    for _ in range(20):
        simulation.play(*ordinary(9), run(900_000))
    assert actions(simulation.play(run(10_000))) == ["notify"]


def test_outliers_during_the_warm_up_do_not_poison_it_either():
    simulation = Simulation(CostSpike)
    simulation.play(*ordinary(50), run(900_000), run(900_000), run(900_000), *ordinary(70))
    assert actions(simulation.play(run(10_000))) == ["notify"]


def test_it_follows_a_lasting_rise_and_a_lasting_fall():
    simulation = Simulation(CostSpike)
    simulation.play(*ordinary(120), *ordinary(40, scale=20))
    assert simulation.play(run(30_000)) == []
    simulation.play(*ordinary(220))
    assert actions(simulation.play(run(30_000))) == ["notify"]


def test_it_follows_a_lasting_change_in_only_some_runs():
    simulation = warm()
    for _ in range(32):
        simulation.play(*ordinary(9), run(30_000))
    assert simulation.play(run(25_000)) == []


def test_the_baseline_survives_a_restart():
    simulation = warm()
    simulation.restart()
    assert actions(simulation.play(*ordinary(5), run(50_000)))[-1] == "notify"


def test_a_window_that_could_never_warm_up_is_refused():
    with pytest.raises(UserError, match="warm_up must not be above window"):
        Simulation(CostSpike, window=50)


def test_the_largest_window_survives_a_restart_and_a_larger_one_is_refused():
    plugin = Plugin(CostBaseline, "cost_spike", {}, "notify", timed=False)
    baseline = plugin.new()
    baseline.usd = baseline.tokens = RecentCosts([0.1] * LARGEST_WINDOW, [(2**40, 0.1)] * LASTING, 2**40, 1, 0.1)
    assert plugin.restore(plugin.dump(baseline)).tokens == baseline.tokens
    with pytest.raises(UserError, match="window"):
        Simulation(CostSpike, window=LARGEST_WINDOW + 1)
