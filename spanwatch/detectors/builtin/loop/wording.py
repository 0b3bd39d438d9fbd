"""What the loop detector tells people, and the agent."""

import json

from spanwatch.detectors.builtin.loop.rows import Mark
from spanwatch.detectors.builtin.loop.table import Counts, Decision
from spanwatch.detectors.finding import Evidence, Finding
from spanwatch.detectors.run import Totals
from spanwatch.detectors.wording import amount, count


def describe(mark: Mark, counts: Counts, decision: Decision, totals: Totals) -> Finding:
    repeats, (advice, hint) = max(counts.repeats.get(mark.tool, 0), mark.times), mark.sign.remedy
    what = mark.sign.words.format(
        tool=mark.tool,
        repeats=count(repeats, "time"),
        calls=count(mark.times or repeats + 1, "time"),  # a call's first time is no repeat, but a reader counts it
        turns=count(sum(counts.repeats.values()), "time"),
    )
    spent = amount(totals.cost_usd, "usd") if totals.cost_usd else amount(totals.tokens, "tokens")
    evidence: Evidence = {"pattern": mark.sign.name.lower(), "row": mark.row.label, "repeats": repeats}
    evidence |= {"leeway": counts.leeway} if counts.leeway > 1 else {}
    return Finding(
        f"{what}{f' ({spent} spent so far)' if totals.tokens else ''}. {decision.grounds}".strip(),
        decision.action,
        subject=mark.tool if decision.urgent else "",  # or an earlier finding of the run would hide it
        advice=f"{advice} {exemption(mark.tool)}",
        evidence=evidence | {"tokens": totals.tokens, "cost_usd": totals.cost_usd},
        tool=mark.tool,
        hint="" if decision.action == "notify" else hint,
        urgent=decision.urgent,
    )


def exemption(tool: str) -> str:
    key = json.dumps(tool, ensure_ascii=False)  # a JSON string is a TOML key too
    return f'If its repeats are never a loop, set {key} = "never" under [detectors.loop.tools].'
