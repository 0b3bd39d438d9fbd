"""Orders, policy and spent budgets as entries of the refusal list, which agents check before a run's first call.

An agent must never refuse a run that the server would let live. So what digests cannot say exactly errs that way.
"""

import re
from collections.abc import Sequence

from spanwatch.control.erasures import digest_of
from spanwatch.control.policy import Rule, decide
from spanwatch.control.records import Command
from spanwatch.detectors.builtin.budget.balances import SharedBudget
from spanwatch.detectors.finding import Finding
from spanwatch.detectors.plugin import Plugin
from spanwatch.protocol import refusals as wire
from spanwatch.protocol.refusals import Condition, Hold, KillOrder, Policy, PolicyRule, Spent
from spanwatch.spans.patterns import fits


def spent_id(per: str, name: str) -> str:
    return wire.digest({"agent": wire.AGENT, "": wire.EVERY_RUN}.get(per, per), name)


def spent_entry(budget: SharedBudget) -> Spent:
    return Spent(budget.label, f"The run was refused: its {budget.label} budget is spent.", budget.resets)


def order_entry(order: Command) -> KillOrder | Hold | None:
    """None for an order that no new run can come under, or that reaches it as a signal."""
    if order.run_id or (order.verb == "kill" and order.trace_id):
        return None
    targets = (("session", order.session), (wire.AGENT, order.agent), (wire.TRACE, order.trace_id))
    match = tuple(Condition(dimension, digest_of(dimension, value)) for dimension, value in targets if value)
    if order.verb == "kill":
        return KillOrder(match, order.rank, _without(order.session, order.reason), order.until)
    return Hold(match, order.rank, "spare" if order.verb == "spare" else "pause")


def _without(session: str, reason: str) -> str:
    """Every agent gets the list, and an operator may well have named the session in the reason."""
    if not session:
        return reason
    return re.sub(rf"(?<!\w){re.escape(session)}(?!\w)", "[session]", reason, flags=re.ASCII)


def policy_entry(rules: Sequence[Rule], budget: Plugin) -> Policy:
    """Which runs the server kills when one of their budgets is spent."""
    finding = Finding("", budget.cls.action)
    told = []
    for rule in rules:
        if fits(budget.name, rule.detector) and fits(finding.tool, rule.tool):
            for_any_run = rule.model_copy(update={"agent": "*", "dimensions": {}})
            kills = decide([for_any_run], budget, finding, "", {}) == "kill"
            patterns = {wire.AGENT: rule.agent, **rule.dimensions}
            # A looser condition may stand in for a rule that spares, and not for one that kills.
            if not kills or all(map(_told_exactly, patterns.values())):
                told.append(PolicyRule(tuple(_condition(*pair) for pair in patterns.items()), kills))
    return Policy((*told, PolicyRule((), decide([], budget, finding, "", {}) == "kill")))


def _told_exactly(pattern: str) -> bool:
    return "?" not in pattern and pattern.count("*") <= 1


def _condition(dimension: str, pattern: str) -> Condition:
    start, *rest = re.split(r"[*?]", pattern)
    return Condition.between(dimension, start, rest[-1]) if rest else Condition.equal(dimension, pattern)
