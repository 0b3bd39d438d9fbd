"""What the loop detector tells people, and the agent."""

from spanwatch.detectors.builtin.loop_calls import HUNCH, WAIT
from spanwatch.detectors.builtin.loop_track import Track
from spanwatch.detectors.finding import Action, Evidence, Finding
from spanwatch.detectors.run import Totals
from spanwatch.detectors.wording import amount, count

# For each pattern: what the latest call did, the advice, and the hint. A hint enters the agent's prompt,
# so it holds nothing from a span, not even a tool's name.
_WORDS = {
    "repeat": (
        "gave a result that the agent already had",
        "Check that the result reaches the model whole, and that the prompt says when to stop.",
        "You are repeating tool calls and getting results that you already have. Do not repeat them. "
        "Use what you have, try a different approach, or stop and say what is missing.",
    ),
    "failure": (
        "failed as it had before",
        "Fix the cause of the failure, or make the tool's error say what to do instead.",
        "Your tool calls keep failing with the same error. Read the error and deal with its cause, "
        "try a different approach, or stop and report the failure.",
    ),
    "polling": (
        "was called again to wait",
        "Check that the job is alive. Give the agent a tool that blocks until it is done, or raise `polls`.",
        "You have checked many times and nothing has changed. Wait much longer between checks, "
        "or stop and report that the job has not finished.",
    ),
    "unproven": (
        "seemed to repeat earlier work",
        "Look at the run: its spans do not show enough to stop it safely. `spanwatch doctor` says what they lack.",
        "",
    ),
}


def describe(track: Track, action: Action, totals: Totals) -> Finding:
    now, call = track.now, track.last.call
    if now.verdict == WAIT:
        pattern = "polling"
        waited = amount(track.last.end - track.waiting_since, "seconds")
        lead = f"Nothing changed in {count(now.polls, 'check')} over {waited}"
    else:
        pattern = "unproven" if now.verdict == HUNCH else "failure" if call.failed else "repeat"
        lead = f"{now.stale:,} of the agent's {count(track.turns, 'turn')} brought nothing new"
    deed, advice, hint = _WORDS[pattern]
    spent = amount(totals.cost_usd, "usd") if totals.cost_usd else amount(totals.tokens, "tokens")
    evidence: Evidence = {
        "pattern": pattern,
        "stale_turns": now.stale,
        "polls": now.polls,
        "turns": track.turns,
        "level": now.level,
        "tokens": totals.tokens,
        "cost_usd": totals.cost_usd,
    }
    return Finding(
        f"{lead}: in the latest, {call.tool} {deed}" + (f" ({spent} spent so far)." if totals.tokens else "."),
        action,
        advice=advice,
        evidence=evidence,
        span_ids=list(track.span_ids),
        tool=call.tool,
        hint="" if action == "notify" else hint,
    )
