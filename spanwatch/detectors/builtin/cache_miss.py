"""An agent whose prompts have stopped hitting the provider's cache."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from spanwatch.detectors import Finding, Fleet, Summary, state
from spanwatch.detectors.base import DAY, HOUR
from spanwatch.detectors.trends import Change, Details, Reading, Sign, TrendDetector
from spanwatch.detectors.trends.samples import named
from spanwatch.detectors.trends.wording import more_a_day

CACHEABLE_TOKENS = 1024  # providers cache no shorter prompt
LEAST_SHARE = 0.2  # an agent that caches less has little to lose
MEMORY_RUNS = 500

CACHED = Sign(
    name="cached",
    label="Cached input",
    title="Prompts have stopped hitting the cache in {agent}",
    advice="Look for something at the start of the prompt that now changes with each call, such as the time, "
    "an id or the order of the tools, and for a change of model or of cache settings.",
    sample="input token",
    tested=False,
)
COLD = replace(CACHED, name="cold", least=0.2, sample="run", tested=True)
COST = replace(CACHED, name="cost", unit="usd")
TOKENS = replace(CACHED, name="tokens", unit="count")


class CacheMiss(TrendDetector):
    """A run is cold if it caches far less than usual. Cold starts come and go, so it takes many in a short span."""

    version = 2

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
        usual, share = change.averages(self.headline(fleet, change))
        clause, usd = "", None
        if (dearer := change.growth(COST.name)) > (longer := change.growth(TOKENS.name)):
            extra = change.after[COST.name].average * (1 - longer / dearer)  # above the usual price of a token
            clause, usd = more_a_day(extra, self.monitor.trends[COST.name], change, fleet.now)
        evidence = {"usual_share": round(usual, 3), "share": round(share, 3), "runs": change.samples}
        hourly = usd and usd * HOUR / DAY
        return Details({**evidence, "usd_an_hour": hourly, "version": named(change.cause)}, "", clause)
