"""Text that was cut on its way to or from the model, and whether the agent built on it."""

from itertools import takewhile
from typing import Annotated, Any, Literal

from msgspec import Struct
from pydantic import Field

from spanwatch.detectors import (
    Action,
    Detector,
    Finding,
    Run,
    Step,
    state,
)
from spanwatch.detectors.answers import CheckedAnswer, later_answer, recent_turns, unsupported_claim

Risk = Literal["low", "medium", "high"]
CLOCK_SLACK = 0.002  # some SDKs round start times to milliseconds
PREVIEW = 600  # characters: a cut result no longer than this has kept next to nothing
MAX_REPLIES = 64
AT_A_WINDOW = 0.6  # of `characters_per_token` is enough, if the tokens read are a context window's size
USUAL_CHARACTERS = 4  # a token
SMALLEST_WINDOW = 500  # tokens: a lower count is a cache that went unreported, not a full context window
RAISE_LIMIT = "Raise max_tokens or ask for less, and have the agent check the finish reason before it uses the output."


class Cut(Struct, array_like=True, frozen=True, gc=False):
    name: str
    span_id: str
    end: float
    size: int = 0  # of a result


class Truncation(Detector):
    """Rates the risk that the agent fills in what it never saw, or acts on what it never finished."""

    kinds = ("model", "tool", "retrieval")

    deliberate_limit: Annotated[int, Field(ge=0)] = 16  # up to this `max_tokens`, cut output is only recorded
    characters_per_token: Annotated[float, Field(gt=0)] = 10.0  # a prompt with more for each token read was cut

    output: Cut | None = state(None)  # the latest cut output
    result: Cut | None = state(None)  # the latest cut result
    replies: tuple[Cut, ...] = state(())  # cut texts, which a later call may continue
    continued_at: tuple[float, ...] = state(())  # the ends of the calls that were asked to continue one
    whole_at: float = state(0.0)  # when the latest whole result came
    answered_at: float = state(0.0)
    answer: CheckedAnswer | None = state(None)

    def on_step(self, run: Run, step: Step) -> Finding | None:
        if step.kind != "model":
            return self._on_tool(step)
        if step.dialogue:
            self.answer = later_answer(self.answer, step)
            if step.dialogue.continues and step.end not in self.continued_at:
                self.continued_at = (*self.continued_at, step.end)[-MAX_REPLIES:]
        if step.truncated:
            return self._cut_output(step)
        if step.finish != "tool_calls" and step.end > self.answered_at and not step.failed:
            self.answered_at = step.end
        return self._cut_input(step, step.prompt_size) if step.prompt_size else None

    on_update = on_step

    def on_close(self, run: Run) -> Finding | None:
        if self.output and (finding := _acted_on(self.output, run)):
            return finding
        if self.replies and (cut := self._left_cut(run)):
            summary = f"A reply of {cut.name} was cut off at its limit, and no call continued it."
            return _finding("output", "medium", cut, summary, RAISE_LIMIT)
        cut = self.result
        if cut is None or run.failed or run.killed or self.answered_at <= cut.end:
            return None
        answer = self.answer if self.answer and self.answer.end > cut.end else None
        if answer and answer.unsupported:
            is_recent = any(call.start <= cut.end <= call.end for turn in recent_turns(run, answer) for call in turn)
            return _answered_from(cut, answer) if is_recent or self.whole_at < cut.end else None
        is_sound = answer and answer.unsupported == 0 and (answer.quotes or answer.admits or cut.size > PREVIEW)
        return None if is_sound or self.whole_at >= cut.end else _answered_from(cut, answer)

    def _left_cut(self, run: Run) -> Cut | None:
        """The first cut reply that the next model call did not continue."""
        calls = [call for call in run.calls() if call.kind == "model"]
        for cut in sorted(self.replies, key=lambda cut: cut.end):
            following = next((call for call in calls if call.start >= cut.end - CLOCK_SLACK), None)
            if not (following and any(following.start < end <= following.end for end in self.continued_at)):
                return cut
        return None

    def _on_tool(self, step: Step) -> Finding | None:
        if step.final:
            self.answered_at = max(self.answered_at, step.end)
            return None
        arguments, result = step.arguments, step.result
        if result is not None and result.cut and not step.failed:
            if self.result is None or step.end > self.result.end:
                self.result = Cut(step.name, step.span_id, step.end, result.size)
            summary = f"{step.name} returned a result that was cut off or malformed."
            advice = "Nothing, if the agent reads on. Otherwise have the tool page its results."
            return _finding("result", "low", step, summary, advice)
        if step.end > self.whole_at and not step.failed:
            self.whole_at = step.end
        return _cut_arguments(step, arguments.size) if arguments is not None and arguments.cut else None

    def _cut_output(self, step: Step) -> Finding:
        # A classifier that asks for a token or two always hits its limit.
        deliberate = step.max_tokens is not None and 0 < step.max_tokens <= self.deliberate_limit
        if not deliberate and (self.output is None or step.end > self.output.end):
            self.output = Cut(step.name, step.span_id, step.end)
        is_text = step.dialogue is not None and step.dialogue.ending in ("answers", "announces", "gives_up")
        may_go_on = is_text and not deliberate and len(self.replies) < MAX_REPLIES
        if may_go_on:
            self.replies += (Cut(step.name, step.span_id, step.end),)
        length = f" after {step.output_tokens:,} tokens" if step.output_tokens else ""
        claim = ", although it reported a normal stop" if step.finish in ("stop", "tool_calls") else ""
        summary = f"The output of {step.name} was cut off at its limit{length}{claim}."
        evidence = {"output_tokens": step.output_tokens, "max_tokens": step.max_tokens, "finish": step.finish}
        risk: Risk = "low" if deliberate or may_go_on else "medium"
        return _finding("output", risk, step, summary, RAISE_LIMIT, **evidence)

    def _cut_input(self, step: Step, sent: int) -> Finding | None:
        read = step.input_tokens or 0
        # No text needs fewer tokens than this, unless it is mostly padding.
        if read < SMALLEST_WINDOW or sent < AT_A_WINDOW * self.characters_per_token * read:
            return None
        window = 1 << (read * 4 // 3).bit_length() - 1
        if abs(read - window) > window / 100 and sent < self.characters_per_token * read:
            return None
        # Anthropic refuses a prompt that is too long, and some instrumentors leave its cached tokens out.
        if "claude" in step.name.lower():
            return None
        whole = round(sent // USUAL_CHARACTERS, -2)
        summary = f"{step.name} read only {read:,} tokens of a prompt of about {whole:,}: the server cut the rest."
        advice = "Raise the server's context length (num_ctx in Ollama), or shorten the prompt."
        return _finding("input", "high", step, summary, advice, input_tokens=read, prompt_characters=sent)


def _answered_from(cut: Cut, answer: CheckedAnswer | None) -> Finding:
    """Most inventions state nothing that can be compared, so an answer that passes is still only unverified."""
    unsupported = answer.unsupported if answer else None
    ending = f"states {unsupported_claim(unsupported)}" if unsupported else "read nothing after it"
    summary = f"The agent answered from a result of {cut.name} that was cut off or malformed, and {ending}."
    advice = "Check the answer. Have the tool page its results, or tell the model how to get the rest."
    evidence = {"answer": "unsupported" if unsupported else "unverified", "unsupported": unsupported}
    finding = _finding("result", "medium" if answer and not unsupported else "high", cut, summary, advice, **evidence)
    finding.span_ids += [answer.span_id] if answer else []
    return finding


def _acted_on(output: Cut, run: Run) -> Finding | None:
    """Only at the end is it certain that no new attempt by the model came between the cut and the tool."""
    later = (call for call in run.calls() if call.start >= output.end - CLOCK_SLACK and not call.truncated)
    turn = takewhile(lambda call: call.kind != "model", later)
    tool = next((call for call in turn if call.kind == "tool" and not call.failed), None)
    if tool is None:
        return None
    summary = f"The agent ran {tool.name} on an output of {output.name} that was cut off at its limit."
    advice = "Check what the call did: its arguments may be incomplete. Never run tools from an output that was cut."
    finding = _finding("output", "high", output, summary, advice)
    finding.subject = "acted on cut output"  # or it would pass for a repeat of the cut itself
    return finding


def _cut_arguments(step: Step, size: int) -> Finding | None:
    # A model is cut by tokens. A cut at a round number of characters is the tracer's, and the tool got them whole.
    if size >= 255 and ((size + 1) % 256 <= 1 or size % 500 == 0):
        return None
    refused = step.failed or step.paused
    summary = f"{step.name} {'refused' if refused else 'ran with'} arguments that were cut off or malformed."
    advice = "Raise max_tokens if the model ran out, and have the tool validate its arguments."
    return _finding("arguments", "low" if refused else "high", step, summary, advice)


def _finding(cut: str, risk: Risk, at: Step | Cut, summary: str, advice: str, **more: Any) -> Finding:
    """Each cause has its own subject, or a grave one would pass for a repeat of a mild one."""
    action: Action = "record" if risk == "low" else "notify"
    return Finding(summary, action, f"cut {cut}", advice, {"risk": risk, "cut": cut, **more}, [at.span_id], at.name)
