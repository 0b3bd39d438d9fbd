"""An agent whose prompts have stopped hitting the provider's cache."""

from copy import copy
from math import log2
from typing import Annotated

from msgspec import Struct
from pydantic import Field

from spanwatch.detectors import Finding, Fleet, FleetDetector, Summary, state
from spanwatch.detectors.wording import count
from spanwatch.figures import money

CACHEABLE_TOKENS = 1024  # providers cache no shorter prompt
LEAST_SHARE = 0.2  # an agent that caches less has little to lose
MEMORY_RUNS = 500
NEW_NORMAL_RUNS = 2000  # a fall that lasts this long is taken to be meant
LEAST_CREDIT = 1.5  # the cold runs that one warm run makes up for
CREDIT_BY_ODDS = 4  # and more, where cold runs are common
VERSIONS = 8
HOUR = 3600


class UsualCaching(Struct, array_like=True):
    """Means over the latest runs."""

    runs: int = 0
    share: float = 0.0  # of input that was cached
    cold: float = 0.0  # the share of runs
    usd: float = 0.0  # of a priced run, as is the next
    tokens: float = 0.0
    version: str = ""

    def learn(self, run: Summary, share: float, cold: bool) -> None:
        self.runs += 1
        weight = 1 / min(self.runs, MEMORY_RUNS)
        self.share += weight * (share - self.share)
        self.cold += weight * (cold - self.cold)
        if run.totals.cost_usd and not run.totals.unpriced_calls:
            self.usd += weight * (run.totals.cost_usd - self.usd)
            self.tokens += weight * (run.totals.tokens - self.tokens)
        if not cold:
            self.version = _version(run)


class CacheFall(Struct, array_like=True):
    """The runs since cold ones began to outweigh the rest."""

    since: float
    before: UsualCaching
    score: float = 0.0
    runs: int = 0
    cached: float = 0.0  # the sum of their shares
    extra_usd: float = 0.0
    versions: dict[str, int] = {}  # of the cold ones
    reported: bool = False

    def add(self, run: Summary, share: float, cold: bool, most: float) -> None:
        """Each cold run counts for less, and each warm one for more, if the agent often starts cold."""
        odds = self.before.cold / max(1 - self.before.cold, 1 / MEMORY_RUNS)
        surprise = -log2(max(self.before.cold, 0.5))
        self.score = min(self.score + (surprise if cold else -max(LEAST_CREDIT, CREDIT_BY_ODDS * odds)), most)
        self.runs += 1
        self.cached += share
        if run.totals.cost_usd and not run.totals.unpriced_calls and self.before.tokens:
            self.extra_usd += run.totals.cost_usd - run.totals.tokens * self.before.usd / self.before.tokens
        version = _version(run)
        if cold and (version in self.versions or len(self.versions) < VERSIONS):
            self.versions[version] = self.versions.get(version, 0) + 1


class CacheMiss(FleetDetector):
    """A run is cold if it caches far less than usual. Cold starts come and go, so it takes many in a short span."""

    resolve_after = 24.0 * HOUR

    below: Annotated[float, Field(gt=0, lt=1)] = 0.5
    cold_runs: Annotated[int, Field(ge=1)] = 20
    warm_up: Annotated[int, Field(ge=1)] = 30

    usual: UsualCaching = state(UsualCaching())
    fall: CacheFall | None = state(None)

    def on_close(self, fleet: Fleet, run: Summary) -> Finding | None:
        totals = run.totals
        if totals.input_tokens < CACHEABLE_TOKENS * max(totals.llm_calls, 1):
            return None
        share = totals.cached_input_tokens / totals.input_tokens
        usual = self.fall.before if self.fall else self.usual
        cold = share < self.below * usual.share
        if cold and not self.fall and usual.runs >= self.warm_up and usual.share >= LEAST_SHARE:
            self.fall = CacheFall(fleet.now, copy(usual))
        self.usual.learn(run, share, cold)
        if self.fall is None:
            return None
        self.fall.add(run, share, cold, self.cold_runs)
        return self._judge(self.fall, fleet.now)

    def _judge(self, fall: CacheFall, now: float) -> Finding | None:
        if fall.score <= 0 or fall.runs >= NEW_NORMAL_RUNS:
            self.fall = None
            if fall.reported and fall.score <= 0:
                self.usual = fall.before  # the fall is no part of what is usual
            ending = "The cache is being hit again." if fall.score <= 0 else "The lower share has become the usual one."
            return Finding(ending, resolved=True) if fall.reported else None
        fall.reported = fall.reported or fall.score >= self.cold_runs
        return _finding(fall, now) if fall.reported else None


def _version(run: Summary) -> str:
    named = (("version", "agent_version"), ("prompt version", "prompt_version"))
    return " and ".join(f"{words} {run.dimensions[key]}" for words, key in named if key in run.dimensions)


def _finding(fall: CacheFall, now: float) -> Finding:
    share, before = fall.cached / fall.runs, fall.before
    version = max(fall.versions, key=fall.versions.__getitem__)
    hourly = fall.extra_usd * HOUR / (now - fall.since) if fall.extra_usd > 0 and now > fall.since else None
    sentences = [f"Cached input has fallen from {before.share:.0%} to {share:.0%} over {count(fall.runs, 'run')}."]
    if hourly:
        sentences.append(f"That costs about {money(hourly)} an hour.")
    if version:
        earlier = f", after {before.version}" if before.version not in ("", version) else ""
        sentences.append(f"It began under {version}{earlier}.")
    return Finding(
        " ".join(sentences),
        advice="Look for something at the start of the prompt that now changes with each call, such as the time, "
        "an id or the order of the tools, and for a change of model or of cache settings.",
        evidence={
            "usual_share": round(before.share, 3),
            "share": round(share, 3),
            "runs": fall.runs,
            "usd_an_hour": hourly,
            "version": version,
        },
    )
