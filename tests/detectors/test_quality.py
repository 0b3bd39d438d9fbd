import random

import pytest

from spanwatch.detectors import Finding
from spanwatch.detectors.builtin.quality import Quality
from spanwatch.testing import Simulation, Trace, detect


def scored(name, values):
    return [Trace().answer().score(name, value).end() for value in values]


def around(mean, runs):
    rng = random.Random(runs)
    return [rng.gauss(mean, 0.05) for _ in range(runs)]


def test_a_score_outside_its_bounds_notifies():
    bounds = {"floors": {"accuracy": 0.7}, "ceilings": {"toxicity": 0.2}}
    assert detect(Quality, *scored("accuracy", [0.7]), *scored("toxicity", [0.2]), *scored("tone", [0]), **bounds) == []
    assert [f.summary for f in detect(Quality, *scored("accuracy", [0.4]), *scored("toxicity", [0.9]), **bounds)] == [
        "The run scored 0.4 for accuracy, below its floor of 0.7.",
        "The run scored 0.9 for toxicity, above its ceiling of 0.2.",
    ]


def test_a_fall_against_history_notifies_once_and_resolves():
    simulation = Simulation(Quality)
    assert simulation.play(*scored("accuracy", around(0.8, 500))) == []
    [fall] = simulation.play(*scored("accuracy", around(0.7, 40)))
    assert (fall.scope, fall.action, fall.subject) == ("fleet", "notify", "accuracy")
    assert [finding.resolved for finding in simulation.play(*scored("accuracy", around(0.8, 100)))] == [True]


@pytest.mark.parametrize(
    ("name", "settings", "worse"),
    [
        ("accuracy", {}, 0.2),
        ("toxicity", {}, 0.8),
        ("verbosity", {"ceilings": {"verbosity": 2}}, 0.8),
        ("risk_awareness", {"higher_is_better": {"risk_awareness": True}}, 0.2),
    ],
)
def test_only_a_change_for_the_worse_counts(name, settings, worse):
    history = around(0.5, 100)
    assert len(detect(Quality, *scored(name, history + around(worse, 20)), **settings)) == 1
    assert detect(Quality, *scored(name, history + around(1 - worse, 20)), **settings) == []


def test_pass_or_fail_scores():
    assert detect(Quality, *scored("passed", [1] * 100 + [0, 0] + [1] * 50)) == []
    assert len(detect(Quality, *scored("passed", [1] * 100 + [0, 1] * 15))) == 1


def test_one_bad_run_is_no_fall_however_many_scores_it_has():
    bad = Trace().answer()
    for _ in range(50):
        bad.score("accuracy", 0)
    assert detect(Quality, *scored("accuracy", around(0.8, 100)), bad.end()) == []


def test_a_score_that_comes_after_its_run_closed_counts():
    simulation, trace = Simulation(Quality, floors={"accuracy": 0.7}), Trace().answer().end()
    simulation.play(trace)
    simulation.wait(60)
    assert len(simulation.play(trace.wait(60).score("accuracy", 0.1))) == 1


def test_scores_that_are_no_numbers_leave_the_history_whole():
    values = [*around(0.8, 60), float("nan"), float("inf"), 1e300, 1e6, *around(0.8, 20), *around(0.5, 20)]
    assert len(detect(Quality, *scored("accuracy", values))) == 1


def test_a_subclass_also_gets_the_steps_without_scores():
    class Unscored(Quality):
        def on_step(self, run, step):
            return None if step.scores else Finding("No score.")

    assert [finding.summary for finding in detect(Unscored, Trace().answer().end())] == ["No score."]


def test_each_score_that_is_out_of_bounds_is_reported_even_from_one_span():
    bounds = {"floors": {"groundedness": 0.7}, "ceilings": {"toxicity": 0.2}}
    apart = Trace().answer().score("groundedness", 0.1).score("toxicity", 0.99).score("toxicity", 0.98).end()
    assert [finding.subject for finding in detect(Quality, apart, **bounds)] == ["groundedness", "toxicity"]
    simulation = Simulation(Quality, **bounds)
    [step] = simulation.steps(Trace().score("toxicity", 0.99))
    step.scores["groundedness"] = 0.1
    [finding] = simulation.send(step)
    assert "0.1 for groundedness, below" in finding.summary
    assert "0.99 for toxicity, above" in finding.summary
