"""An agent whose prompts have stopped hitting the provider's cache."""

from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field

from spanwatch.detectors import Finding, Fleet, Summary, state
from spanwatch.detectors.finding import Evidence
from spanwatch.detectors.run import VERSIONS
from spanwatch.detectors.trends.change import Change
from spanwatch.detectors.trends.detector import Details, TrendDetector
from spanwatch.detectors.trends.samples import Reading, Sign, named
from spanwatch.detectors.trends.trend import DAY, HOUR
from spanwatch.detectors.trends.wording import more_a_day

CACHEABLE_TOKENS = 1024  # providers cache no shorter prompt
LEAST_SHARE = 0.2  # an agent that caches less has little to lose
MEMORY_RUNS = 500

CACHED = Sign(
    name="cached",
    subject="",
    label="Cached input",
    title="Prompts have stopped hitting the cache in {agent}",
    advice="Look for something at the start of the prompt that now changes with each call, such as the time, "
    "an id or the order of the tools, and for a change of model or of cache settings.",
    sample="input token",
    tested=False,
)
COLD = replace(CACHED, name="cold", least=0.2, suspects=VERSIONS, sample="run", tested=True)
COST = replace(CACHED, name="cost", unit="usd")
TOKENS = replace(CACHED, name="tokens", unit="count")


class CacheMiss(TrendDetector):
    """A run is cold if it caches far less than usual. Cold starts come and go, so it takes many in a short span."""

    version = 2
    signs: ClassVar[dict[str, Sign]]

    below: Annotated[float, Field(gt=0, lt=1)] = 0.5  # a run is cold below this fraction of the usual cached share
    cold_runs: Annotated[int, Field(ge=1)] = 20  # the fewest cold runs that make a finding
    warm_up: Annotated[int, Field(ge=1)] = 30  # how many runs it must see first

    runs: int = state(0)
    share: float = state(0.0)  # of input that is usually cached

    @classmethod
    def check_settings(cls) -> None:
        cold = replace(COLD, fewest=cls.cold_runs, warm_up=cls.warm_up)
        cls.signs = {sign.name: sign for sign in (CACHED, cold, COST, TOKENS)}

    def on_close(self, fleet: Fleet, run: Summary) -> list[Finding] | None:
        totals = run.totals
        if totals.input_tokens < CACHEABLE_TOKENS * max(totals.llm_calls, 1):
            return None
        share = totals.cached_input_tokens / totals.input_tokens
        cold = self.share >= LEAST_SHARE and share < self.below * self.share
        if not self.monitor.changes:
            self.runs = min(self.runs + 1, MEMORY_RUNS)
            self.share += (share - self.share) / self.runs
        if not self.share:
            return None
        readings: list[Reading] = [(self.signs[COLD.name], cold, cold), (CACHED, 0, share)]
        if totals.cost_usd and not totals.unpriced_calls:
            readings += (COST, 0, totals.cost_usd), (TOKENS, 0, totals.tokens)
        return self.watch(fleet, readings, fleet.versions)

    def headline(self, fleet: Fleet, change: Change) -> Sign:
        return CACHED if CACHED.name in change.after else COLD

    def details(self, fleet: Fleet, change: Change) -> Details:
        name = self.headline(fleet, change).name
        evidence = {"usual_share": round(change.before[name].average, 3), "share": round(change.after[name].average, 3)}
        clause = ""
        daily: Evidence = {}
        # What its runs pay above the usual price of a token.
        if change.growth(COST.name) > change.growth(TOKENS.name):
            extra = change.after[COST.name].average * (1 - change.growth(TOKENS.name) / change.growth(COST.name))
            clause, daily = more_a_day(extra, self.monitor.trends[COST.name], change, fleet.now)
        hourly = usd * HOUR / DAY if isinstance(usd := daily.get("usd_a_day"), float) else None
        return "", clause, {**evidence, "runs": change.samples, "usd_an_hour": hourly, "version": named(change.cause)}
