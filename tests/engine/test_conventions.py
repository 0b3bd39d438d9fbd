"""What is written or matched in one way everywhere."""

import pytest

from spanwatch.common.figures import money
from spanwatch.control.policy import Rule


@pytest.mark.parametrize(
    ("usd", "text"),
    [
        (0, "$0.00"),
        (1204.5, "$1,204.50"),
        (0.4237, "$0.42"),
        (0.05, "$0.05"),
        (0.09999, "$0.10"),
        (4.25e-5, "$0.0000425"),
    ],
)
def test_money(usd, text):
    assert money(usd) == text


@pytest.mark.parametrize(
    ("pattern", "name", "matches"),
    [
        ("bot[prod]", "bot[prod]", True),
        ("bot[prod]", "botp", False),
        ("*[prod]", "客服[prod]", True),
        ("bot[!?]", "bot[!a]", True),
        ("bot", "Bot", False),
    ],
)
def test_a_policy_takes_brackets_as_they_stand(pattern, name, matches):
    rule = Rule(agent=pattern, tool=pattern, dimensions={"tenant": pattern}, max_action="notify")
    assert rule.matches(name, "loop", name, {"tenant": name}) == matches
