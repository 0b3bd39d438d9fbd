"""A run that did not crash, and did not finish its task either."""

from msgspec import Struct

from spanwatch.detectors import Detector, Finding, Run, Step, state
from spanwatch.detectors.purposes import hands_over, purpose_by_name
from spanwatch.detectors.usual import Usual

USUALLY = 0.75  # of runs
HABIT = 0.25  # of runs: an agent that so often ends on a call in text has a client that runs such calls
CLOCK_SLACK = 0.002  # some SDKs round start times to milliseconds
MAX_TOOLS = 32
ANSWERS, CALLS_IN_TEXT = "(answers)", "(calls in text)"  # what is learned besides tools

_REPORTS = {
    "tool_call": (
        "The run ended on a call of {tool}, with no answer. This agent's runs usually answer.",
        "Check whether it hit a limit on steps or time. If the tool delivers the result, list it under `final_tools`.",
    ),
    "blank": (
        "The run ended on a blank reply. This agent's runs usually answer.",
        "Have the agent ask again after a blank reply, and check whether reasoning used up max_tokens.",
    ),
    "announces": (
        "The agent announced its next step, and then stopped.",
        "Have the agent go on when a reply has neither a tool call nor a result.",
    ),
    "writes_call": (
        "The agent wrote a tool call as text, and nothing ran it.",
        "Check that the model's server parses its tool calls, and that the request lists the tools.",
    ),
    "gives_up": (
        "The agent said that it could not do the task.",
        "Read its last reply: it may lack a tool, a permission or a working service.",
    ),
}


class Last(Struct, array_like=True, frozen=True, gc=False, order=True):
    """A run's latest reply, or its latest tool call."""

    end: float
    ending: str  # a reply's Ending, or "tool_call", or "hands_over"
    tool: str
    span_id: str
    start: float


class UsualEndings(Usual):
    """How often an agent's runs answer, and how often a run that calls each tool ends there."""


class Unfinished(Detector):
    """Looks only at how a run ends."""

    companions = (UsualEndings,)

    reply: Last | None = state(None)
    call: Last | None = state(None)
    tools: tuple[str, ...] = state(())
    asks_for_tools: bool = state(False)  # its model does so through the API, and not in text
    paused_at: float = state(0.0)
    taught: bool = state(False)

    def on_step(self, run: Run, step: Step) -> None:
        if step.paused or step.killed or step.kind == "approval":
            self.paused_at = max(self.paused_at, step.end)
        elif step.kind == "model":
            if not step.failed:
                self._on_reply(step)
        elif step.kind in ("tool", "handoff") and not step.inferred:
            ends = step.final or step.kind == "handoff" or hands_over(step.name)
            call = Last(step.end, "hands_over" if ends else "tool_call", step.name, step.span_id, step.start)
            if self.call is None or call > self.call:
                self.call = call
            if not ends and step.name not in self.tools and len(self.tools) < MAX_TOOLS:
                self.tools += (step.name,)

    def on_update(self, run: Run, step: Step) -> None:
        if step.dialogue or step.paused:
            self.on_step(run, step)

    def _on_reply(self, step: Step) -> None:
        ending, tool = (step.dialogue.ending, step.dialogue.tool) if step.dialogue else ("", "")
        known = self.reply
        if tool or step.finish == "tool_calls":
            self.asks_for_tools = True
            reply = Last(step.end, "hands_over" if hands_over(tool) else "tool_call", tool, step.span_id, step.start)
        else:
            reply = Last(step.end, "" if step.truncated and ending != "blank" else ending, "", step.span_id, step.start)
        # Of two spans around one call, the outer may be the one without messages.
        twins = known and known.start < reply.end and reply.start < known.end and bool(known.ending) != bool(ending)
        if known is None or (bool(reply.ending) if twins else reply > known):
            self.reply = reply

    def on_close(self, run: Run) -> Finding | None:
        last = self._last_step()
        if last is None or run.failed or run.killed or self.paused_at >= last.end:
            return None
        # With no root, the run may only be waiting for a slow tool.
        if not (run.rooted or last.ending == "gives_up"):
            return None
        if not self.taught:
            self.taught = True
            ended_on = {tool: last.ending == "tool_call" and tool == last.tool for tool in self.tools}
            answers = last.ending not in ("tool_call", "blank")
            run.report(UsualEndings, "", ended_on | {ANSWERS: answers, CALLS_IN_TEXT: last.ending == "writes_call"})
        if last.ending not in _REPORTS or self._is_ordinary(run, last):
            return None
        summary, advice = _REPORTS[last.ending]
        summary = summary.format(tool=last.tool)
        return Finding(summary, advice=advice, evidence={"ending": last.ending}, span_ids=[last.span_id])

    def _last_step(self) -> Last | None:
        reply, call = self.reply, self.call
        if reply is None or call is None or call.end <= reply.end or reply.ending == "hands_over":
            return reply
        # A tool that the model did not ask for is the agent's own code at work, as when it saves the answer.
        unasked = self.asks_for_tools and reply.ending in ("", "answers") and call.start >= reply.end - CLOCK_SLACK
        return reply if unasked else call

    def _is_ordinary(self, run: Run, last: Last) -> bool:
        if last.ending in ("announces", "writes_call"):
            return UsualEndings.share(run, CALLS_IN_TEXT) >= HABIT
        if last.ending == "gives_up":
            return False
        # A call that was never made may be waiting for approval, or be the client's to make.
        never_made = last.ending == "tool_call" and last is self.reply
        if never_made and (purpose_by_name(last.tool) != "lookup" or run.totals.llm_calls == 1):
            return True
        closes_runs = UsualEndings.share(run, last.tool, early=True) >= USUALLY
        return closes_runs or UsualEndings.share(run, ANSWERS) < USUALLY
