"""Timelines from spans to messages: the real engine and the alerts stage, on one simulated clock."""

import pytest

from spanwatch.control.records import Receipt
from spanwatch.settings import Settings
from spanwatch.testing import Simulation, Trace
from tests.alerts.bench import Bench

ONLY_NOTIFY = '[[policy]]\ndetector = "loop"\nmax_action = "notify"\n'
DAILY = '[[detectors.budget.periods]]\nperiod = "day"\nper = "tenant"\nsteps = {}\nonly = ["{}"]\n'


class Scene:
    def __init__(self, config=""):
        self.simulation, self.bench = Simulation(config=config, live=True), Bench()
        self.bench.orders = self.simulation.engine.context.orders
        self.bench.restart()
        self.passed_on = 0

    def play(self, trace):
        self.simulation.play(trace)
        self.wait(0)

    def wait(self, seconds):
        self.simulation.wait(seconds)
        bench, records = self.bench, self.simulation.records
        bench.now = self.simulation.now
        bench.apply(*records[self.passed_on :])
        self.passed_on = len(records)
        bench.alerts.advance(bench.now)
        bench.flush()

    def loop(self, trace, turns):
        for _ in range(turns):
            self.play(trace.model().tool("search", {"order": 7}, ["Order 17", "Order 70"], seconds=20))

    def work(self, trace, turns):
        for _ in range(turns):
            number = len(trace.spans)
            self.play(trace.model().tool("fetch", {"page": number}, f"page {number} " * 40, seconds=20))

    def titles(self, detector):
        return [message.title for message in self.bench.messages if message.detector == detector]

    def incidents(self, detector):
        return [incident for incident in self.bench.incidents if incident.detector == detector]


@pytest.mark.parametrize(
    ("config", "order", "headline"),
    [
        ("", None, "kill ignored"),
        ("", "pause", "kills paused"),
        ("shadow = true", None, "would be killed"),
        (ONLY_NOTIFY, None, ""),
    ],
)
def test_a_loop_that_nothing_stops_fires_until_it_ends(config, order, headline):
    scene, trace = Scene(config), Trace("shop")
    if order:
        scene.simulation.order(order)
    scene.loop(trace, 20)
    (before,) = scene.incidents("loop")
    scene.loop(trace, 100)
    (incident,) = scene.incidents("loop")
    assert (incident.status, incident.headline) == ("firing", headline)
    assert incident.cost_usd > 3 * before.cost_usd
    assert len(scene.titles("loop")) <= 3
    assert ("not stopped yet" in scene.titles("loop")[0]) == (config == "")
    scene.wait(601)
    assert scene.titles("loop")[-1] == "Resolved: loop in shop"


def test_a_run_that_ignores_a_budgets_kill_fires_although_the_budget_says_it_only_once():
    scene, trace = Scene("[detectors.budget]\nrun.steps = 10"), Trace("shop")
    scene.work(trace, 100)
    (incident,) = scene.incidents("budget")
    assert (incident.status, incident.headline) == ("firing", "kill ignored")
    assert "of a budget of 10 steps" in incident.summary
    assert scene.titles("budget")[0] == "budget in shop (run), not stopped yet"


def test_runs_that_finish_just_within_their_budget_are_not_said_to_await_a_kill():
    scene = Scene("[detectors.budget]\nrun.tokens = 1000")
    for seed in range(2):
        scene.play(Trace("shop", seed=seed).model(input_tokens=900, output_tokens=50).end())
    scene.wait(60)
    assert scene.titles("budget")[-1] == "Update: budget in shop (run), 2 runs"


def test_calls_without_a_price_are_no_warning_of_a_kill():
    scene = Scene("[detectors.budget]\nrun.usd = 10")
    scene.work(Trace("shop").model("homemade"), 1)
    assert scene.titles("budget") == ["budget in shop (unpriced)"]


def test_a_run_that_gets_out_of_its_loop_lets_the_incident_end_while_it_works_on():
    scene, trace = Scene(ONLY_NOTIFY), Trace("shop")
    scene.loop(trace, 8)
    scene.work(trace, 40)
    assert scene.titles("loop") == ["loop in shop", "Resolved: loop in shop"]


def test_a_tenant_whose_budget_is_raised_resolves_only_its_own_warning():
    scene = Scene(DAILY.format(10, "acme") + DAILY.format(10, "zed"))
    acme, zed = (Trace("shop", dimensions={"tenant": tenant}) for tenant in ("acme", "zed"))
    for trace in (acme, zed):
        scene.work(trace, 4)
        scene.play(trace.model())
    raised = [{"period": "day", "per": "tenant", "steps": n, "only": [name]} for name, n in (("acme", 99), ("zed", 10))]
    scene.simulation.engine.configure(Settings(detectors={"budget": {"periods": raised}}))
    scene.work(acme, 1)
    assert [(incident.summary.split()[2], incident.status) for incident in scene.incidents("budget")] == [
        ("acme", "resolved"),
        ("zed", "firing"),
    ]


@pytest.mark.parametrize("receipt_first", [False, True])
def test_a_run_counts_as_steered_only_once_its_agent_has_taken_the_hint(receipt_first):
    scene, trace = Scene(), Trace("shop")
    while not scene.simulation.signals:
        scene.wait(0)
        scene.simulation.play(trace.model().tool("search", {"order": 7}, ["Order 17", "Order 70"], seconds=20))
    [hint] = scene.simulation.signals
    taken = Receipt(signal_id=hint.id, trace_id=hint.trace_id, status="steered")
    if not receipt_first:
        scene.wait(60)
        assert scene.incidents("loop")[0].outcomes == {"reported": 1}
        assert not any("steered" in message.title for message in scene.bench.messages)
    scene.bench.apply(taken, taken)
    scene.wait(60)
    assert scene.incidents("loop")[0].outcomes == {"steered": 1}


def test_a_run_that_keeps_making_new_calls_is_not_said_to_be_near_a_kill():
    scene, trace = Scene(), Trace("shop")
    for number in range(30):
        scene.play(trace.model().tool("search", {"query": f"kettle {number}"}, [], seconds=20))
    assert scene.titles("loop") and not any("not stopped yet" in title for title in scene.titles("loop"))
