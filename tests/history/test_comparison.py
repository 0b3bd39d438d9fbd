import random

import msgspec
import pytest
from scipy.stats import ttest_ind

from spanwatch.common.errors import UserError
from spanwatch.history.views.comparison import compare
from spanwatch.history.views.listing import line_of
from tests.history.making import run

TEMPLATE = line_of(run(1))


def sample(rng, size, success=0.8, cost=1.0, outages=0.1):
    """Tool failures come a run at a time, as they do when a service is down."""
    return [
        msgspec.structs.replace(
            TEMPLATE,
            succeeded=rng.random() < success,
            cost_usd=cost * rng.lognormvariate(0, 0.7),
            tool_calls=(calls := rng.randint(1, 20)),
            tool_errors=calls * (rng.random() < outages),
        )
        for _ in range(size)
    ]


def verdicts(before, after, tolerance=0.05):
    return {each.measure: each.verdict for each in compare(before, after, 0.95, tolerance).differences}


def test_equal_versions_seldom_fail():
    rng = random.Random(1)
    assert sum(compare(sample(rng, 40), sample(rng, 40), 0.95, 0).worse for _ in range(400)) <= 16


@pytest.mark.parametrize(
    ("change", "measure"),
    [({"success": 0.55}, "success"), ({"cost": 1.6}, "cost_usd"), ({"outages": 0.35}, "tool_failure_rate")],
)
def test_a_real_change_is_found_in_its_own_direction(change, measure):
    rng = random.Random(2)
    before, after = sample(rng, 300), sample(rng, 300, **change)
    assert [name for name, verdict in verdicts(before, after).items() if verdict == "worse"] == [measure]
    assert verdicts(after, before)[measure] == "better"


def test_the_interval_of_a_mean_is_scipys():
    rng = random.Random(3)
    before, after = sample(rng, 7), sample(rng, 12, cost=3)
    cost = compare(before, after, 0.95, 0).differences[2]
    test = ttest_ind([run.cost_usd for run in after], [run.cost_usd for run in before], equal_var=False)
    assert (cost.low, cost.high) == pytest.approx(test.confidence_interval(1 - 0.05 / 4))


def test_a_small_sure_rise_is_tolerated_and_no_price_is_unknown():
    def priced(cost):
        return [msgspec.structs.replace(TEMPLATE, cost_usd=cost)] * 5

    assert verdicts(priced(1.0), priced(1.02))["cost_usd"] == "no clear change"
    assert verdicts(priced(1.0), priced(1.02), tolerance=0)["cost_usd"] == "worse"
    assert verdicts(priced(1.0), priced(None))["cost_usd"] == "unknown"
    with pytest.raises(UserError, match="candidate has 0"):
        verdicts(priced(1.0), [])
