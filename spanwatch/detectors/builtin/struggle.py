"""A run that has had clearly more fruitless turns than its agent's successful runs ever have."""

from math import floor
from typing import Annotated, Any

from pydantic import Field
from xxhash import xxh3_64_digest

from spanwatch.content.results.repeats import essence
from spanwatch.detectors import Detector, Finding, Fleet, FleetDetector, Run, Step, Verdict, state
from spanwatch.detectors.base import BaseDetector
from spanwatch.detectors.invocation import invocation_of
from spanwatch.detectors.outcome import failed
from spanwatch.detectors.usual import BLOCK_RUNS, Peak
from spanwatch.detectors.wording import count

REMEMBERED_BYTES = 128 * 8  # the latest 128 calls
VERDICTS = 50


class StruggleSettings(BaseDetector):
    successes: Annotated[int, Field(ge=1)] = 5  # how many successful runs it must see first
    multiple: Annotated[float, Field(ge=1)] = 1.5  # of the most fruitless turns that any successful run has had
    margin: Annotated[int, Field(ge=0)] = 2  # the turns that are added to that

    @classmethod
    def allowed(cls, most: int) -> int:
        return floor(cls.multiple * most + cls.margin)


class StruggleRecord(StruggleSettings, FleetDetector):
    """One instance for each agent that reports outcomes. It publishes the most fruitless turns of a success."""

    peak: Peak = state(Peak())
    announced: int | None = state(None)
    wrong: dict[str, tuple[int, int]] = state({})  # by finding: its fruitless turns, and the successes until then

    def on_report(self, fleet: Fleet, value: int) -> None:
        self.peak.add(value)
        self._announce(fleet)

    def on_verdict(self, fleet: Fleet, verdict: Verdict) -> None:
        """A run that was flagged wrongly counts as a success, for as long as that verdict stands."""
        self.wrong.pop(verdict.finding_id, None)
        if not verdict.right and isinstance(turns := verdict.evidence.get("fruitless_turns"), int):
            self.wrong[verdict.finding_id] = turns, self.peak.runs
            self.wrong = dict(list(self.wrong.items())[-VERDICTS:])
        self._announce(fleet)

    def _announce(self, fleet: Fleet) -> None:
        excused = [turns for turns, runs in self.wrong.values() if self.peak.runs - runs < 2 * BLOCK_RUNS]
        most = max([self.peak.highest, *excused])
        if self.peak.runs >= self.successes and most != self.announced:
            self.announced = most
            fleet.publish(most)

    @classmethod
    def explain(cls, subject: str, published: Any) -> str:
        most, allowed = count(published, "fruitless turn"), cls.allowed(published)
        return f"Successful runs have at most {most}, so a run with more than {allowed:,} is reported."


class Struggle(StruggleSettings, Detector):
    """A turn is fruitless if each of its calls fails, or repeats a call and gets the result that it had before."""

    kinds = ("tool", "retrieval")
    companions = (StruggleRecord,)

    seen: bytes = state(b"")
    fruitless: int = state(0)
    turn: int = state(-1)
    turn_is_fruitless: bool = state(False)
    taught: bool = state(False)

    def on_step(self, run: Run, step: Step) -> Finding | None:
        fruitless = step.failed or self._repeats(step)
        turn = run.totals.llm_calls or run.totals.tool_calls
        if turn != self.turn:
            self.turn, self.turn_is_fruitless = turn, fruitless
            self.fruitless += fruitless
        elif self.turn_is_fruitless and not fruitless:
            self.turn_is_fruitless = False
            self.fruitless -= 1
        if not (fruitless and self.turn_is_fruitless):
            return None
        most = run.published(StruggleRecord)
        return None if most is None or self.fruitless <= self.allowed(most) else self._finding(step, most)

    def on_close(self, run: Run) -> None:
        if "outcome" in run.dimensions and not (self.taught or failed(run) or "kill" in run.actions.values()):
            self.taught = True
            run.report(StruggleRecord, "", self.fruitless)
        if run.rooted:
            self.seen = b""

    def _repeats(self, step: Step) -> bool:
        arguments, result = step.arguments, step.result
        if arguments is None or result is None or arguments.cut:
            return False
        key = xxh3_64_digest(step.name.encode(errors="replace"), essence(arguments) ^ result.exact << 1)
        if key in self.seen:
            return not invocation_of(step).waits()
        self.seen = self.seen[-REMEMBERED_BYTES:] + key
        return False

    def _finding(self, step: Step, most: int) -> Finding:
        return Finding(
            f"{count(self.fruitless, 'turn')} of this run only failed or repeated a call, last to {step.name}. "
            f"This agent's successful runs have had at most {most:,}.",
            advice="See what the run is stuck on. If such runs do succeed, mark this finding wrong, "
            "or raise `multiple` or `margin` under [detectors.struggle].",
            evidence={"fruitless_turns": self.fruitless, "most_in_a_success": most},
            span_ids=[step.span_id],
            hint="Many of your calls have failed or brought nothing new. "
            "Step back and try a different approach, or stop and say what is in the way.",
        )
