"""The vital signs of one agent."""

from math import log

from spanwatch.common.figures import measure, number
from spanwatch.detectors import Finding, Fleet, Verdict, state
from spanwatch.detectors.base import DAY
from spanwatch.detectors.builtin.vitals import signs
from spanwatch.detectors.builtin.vitals.flood import Senders
from spanwatch.detectors.builtin.vitals.silence import Pulse
from spanwatch.detectors.trends import Change, Details, Reading, Sign, TrendDetector
from spanwatch.detectors.trends.change import NOTABLE
from spanwatch.detectors.trends.samples import Labels, key_from
from spanwatch.detectors.trends.wording import more_a_day, rounded

# A run's labels, cost, tokens, steps and tokens a prompt; its error's class if it crashed; whether its outcome was
# bad, its answer blank and its output cut; and the detectors that found something in it.
Measure = tuple[Labels, float | None, int, int, float, str | None, bool | None, bool, bool, list[str]]


class AgentVitals(TrendDetector):
    resolve_after = 3 * DAY  # longer than a weekend
    _room = 0.2

    senders: Senders = state(Senders())
    pulse: Pulse = state(Pulse())
    detectors: dict[str, float] = state({})  # the run detectors, and since when each has been switched on
    troubles: list[str] = state([])  # those of them that have ever found something

    @classmethod
    def _verdict_subject(cls, verdict: Verdict) -> str:
        return ""

    def on_report(self, fleet: Fleet, value: Measure) -> list[Finding] | None:
        labels, cost, tokens, steps, prompt, error, bad_outcome, blank, cut, found = value
        findings = self.pulse.beat(fleet)
        weight = self.senders.add(fleet, labels, cost, findings)
        if weight is None:
            return findings
        crashed = error is not None
        readings: list[Reading] = [(signs.CRASHES, crashed, crashed)]
        if error is not None:
            self.note_error(error)
        else:  # or a mended crash would look like a rise in everything else
            amounts = (signs.COST, cost), (signs.TOKENS, tokens), (signs.STEPS, steps), (signs.PROMPT, prompt)
            readings += [(sign, log(amount), amount) for sign, amount in amounts if amount]
            readings += (signs.BLANKS, blank, blank), (signs.CUTS, cut, cut)
            if bad_outcome is not None:
                readings.append((signs.OUTCOMES, bad_outcome, bad_outcome))
        if blank or cut:  # the signs above say it better
            found = [name for name in found if not {"unfinished": blank, "truncation": cut}.get(name)]
        if found or len(self.detectors) != len(fleet.detectors):
            self._note_detectors(fleet, found)
        for name in self.troubles:
            readings.append((signs.findings_of(name), name in found, name in found))
        news = self.watch(fleet, readings, labels, weight)
        return findings + (news or []) if findings else news

    def _note_detectors(self, fleet: Fleet, found: list[str]) -> None:
        """A detector's findings cost nothing to watch until it has one."""
        self.detectors = {name: self.detectors.get(name, fleet.now) for name in fleet.detectors}
        for name in found:
            if name in self.detectors and name not in self.troubles:
                self.troubles.append(name)
                self.monitor.begin_at_zero(signs.findings_of(name), signs.CRASHES.name, self.detectors[name])

    def on_timer(self, fleet: Fleet) -> list[Finding]:
        return self.pulse.listen(fleet) + self.senders.listen(fleet)

    def _timer_seconds(self, now: float) -> float:
        return min(self.pulse.patience(now), self.senders.patience)

    def on_verdict(self, fleet: Fleet, verdict: Verdict) -> list[Finding]:
        findings = super().on_verdict(fleet, verdict)
        if verdict.accepted or not verdict.right:
            findings += self.pulse.accept(fleet, verdict.subject) + self.senders.accept(fleet, verdict.subject)
        return findings

    def _erase(self, digests: list[str]) -> bool:
        return self.senders.forget(set(map(key_from, digests))) | super()._erase(digests)

    def sign(self, name: str) -> Sign:
        return signs.AGENT_SIGNS.get(name) or signs.findings_of(name.removesuffix(" findings"))

    def headline(self, fleet: Fleet, change: Change) -> Sign:
        """Tokens and steps often show a rise first, but money is what people want to hear of."""
        known = [sign for sign in signs.SPEND if sign.name in change.after] or [self.sign(change.sign)]
        return max(known, key=lambda sign: min(change.growth(sign.name), NOTABLE))

    def details(self, fleet: Fleet, change: Change) -> Details:
        if change.sign == signs.CRASHES.name:
            return self.usual_error(int(change.after[change.sign].amount))
        if change.growth(signs.COST.name) < NOTABLE:
            return Details(sentence=_why_dearer(change))
        before, after = change.averages(signs.COST)
        clause, usd = more_a_day(after - before, self.monitor.trends[signs.COST.name], change, fleet.now)
        return Details({"usd_a_day": usd}, _why_dearer(change), clause)


def _why_dearer(change: Change) -> str:
    sentences = []
    if change.growth(signs.STEPS.name) >= NOTABLE:
        before, after = change.averages(signs.STEPS)
        sentences.append(f"A run takes {measure(after, 'count')} steps, up from {measure(before, 'count')}.")
    if change.growth(signs.PROMPT.name) >= NOTABLE:
        before, after = change.averages(signs.PROMPT)
        sentences.append(f"The prompt grew by {number(rounded(after - before))} tokens.")
    if change.growth(signs.COST.name) >= NOTABLE**2 * change.growth(signs.TOKENS.name) > 0:
        sentences.append("Each token costs more, as with a dearer model or less caching.")
    return " ".join(sentences)
