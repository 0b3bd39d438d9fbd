"""Limits that the user set on money, tokens, steps and time."""

from collections.abc import Iterator
from operator import sub

from spanwatch.detectors import Detector, Finding, Run, Step, state
from spanwatch.detectors.builtin.budget import accounts
from spanwatch.detectors.builtin.budget.accounts import BudgetSettings, Cap, PeriodCap, Share, Tally, Usage, fullest
from spanwatch.detectors.builtin.budget.balances import SharedBudget, shared_budgets
from spanwatch.detectors.builtin.stall import explains_silence
from spanwatch.detectors.finding import STRENGTH
from spanwatch.protocol.refusals import BUDGET
from spanwatch.protocol.step import Allowance
from spanwatch.spans.patterns import entry_for

POLL_SECONDS = 2.0  # how soon a run that is in a long call learns that a shared budget is spent
UNPRICED = "unpriced"  # the subject of the finding that some calls cannot be counted


class Budget(BudgetSettings, Detector):
    """Warns on the way to a limit, and stops the run once past it. It does nothing unless a budget is set."""

    companions = (accounts.SessionAccount, accounts.PeriodAccount)
    fused = False  # a spent budget is meant to stop every run

    charged: dict[str, list[float]] | None = state(None)  # what each kind of account has been told
    resting: bool = state(False)  # its silence is no sign that it is still going
    said: dict[str, int] | None = state(None)  # by subject, the strength of the strongest finding so far

    @classmethod
    def check_settings(cls) -> None:
        super().check_settings()
        cls._dormant = not (cls.run or cls.agents or cls.session or cls.periods)

    @classmethod
    def _warns_of_kill(cls, finding: Finding) -> bool:
        return cls.action == "kill" and finding.subject != UNPRICED

    def on_step(self, run: Run, step: Step) -> Finding | None:
        if self._dormant and not run.allowance:
            return None
        if step.end >= run.end:
            self.resting = explains_silence(run, step)
        if step.refusal:
            self._charge(run, Tally(), refused_by=step.refusal[0].removeprefix(f"{BUDGET}/"))
        # A run that has done its work is not to blame for what others have spent since.
        return self._check(run, run.seconds, shared=step.kind not in ("agent", "workflow") or not run.rooted)

    on_update = on_step

    def on_close(self, run: Run) -> Finding | None:
        return None if self._dormant and not run.allowance else self._check(run, run.seconds, shared=False)

    def timer(self, run: Run) -> float | None:
        if (self._dormant and not run.allowance) or run.killed:
            return None
        elapsed = _elapsed(run)
        limits = [cap.seconds for cap in self._own_caps(run) if cap.seconds is not None]
        marks = [mark for limit in limits for mark in (self.warn_at * limit, limit)]
        waits = [mark - elapsed + 0.001 for mark in marks if mark >= elapsed]
        if self.session or self.periods or (limits and not waits):
            # Every step checks too, so a run that stays quiet is looked at less and less often.
            waits.append(max(POLL_SECONDS, (run.now - run.last_arrival) / 4))
        return min(waits, default=None)

    def on_timer(self, run: Run) -> Finding | None:
        if self.resting or run.rooted or run.killed:
            return None
        return self._check(run, _elapsed(run), shared=True)

    def _own_caps(self, run: Run) -> list[Cap | Allowance]:
        return [cap for cap in (run.allowance, entry_for(run.agent, self.agents) or self.run) if cap is not None]

    def _check(self, run: Run, seconds: float, *, shared: bool) -> Finding | None:
        firm = run.firm_totals()
        spent = firm.cost_usd or 0.0, firm.tokens, firm.steps
        usage = [*spent, max(seconds, 0.0)]
        if self.session or self.periods:
            self._charge(run, Tally(*spent, max(run.seconds, 0.0), unpriced_calls=firm.left_out_calls))
        said, findings = self.said or {}, list(self._findings(run, usage, shared))
        # A hook returns one finding, so each waits its turn.
        news = [finding for finding in findings if STRENGTH[finding.action] > said.get(finding.subject, -1)]
        if not news:
            # A kill that was withheld is asked for again.
            return None if run.killed else next((finding for finding in findings if finding.action == "kill"), None)
        finding = max(news, key=lambda finding: STRENGTH[finding.action])
        self.said = said | {finding.subject: STRENGTH[finding.action]}
        return finding

    def _accounts(self, run: Run) -> Iterator[tuple[SharedBudget, str]]:
        """The shared budgets that cover the run, the session's first, each with the name of the run's account."""
        for budget in sorted(shared_budgets(type(self), run.now), key=lambda budget: budget.resets is not None):
            if (name := budget.name_of(run)) is not None:
                yield budget, name

    def _charge(self, run: Run, usage: Tally, refused_by: str = "") -> None:
        """Tell each account what the run has used since it last did: all of it, if the dimension has only now come."""
        charged = self.charged = self.charged or {}
        for budget, name in self._accounts(run):
            cap, key = budget.cap, budget.label if budget.resets else ""
            before = Tally(*charged.get(key, ()))
            # Use is never taken back, but a later span may bring a call's price.
            used = map(max, usage[: len(accounts.UNITS)], before)
            charged[key] = [*used, before.refused_runs or float(refused_by == budget.label), usage.unpriced_calls]
            if any(more := list(map(sub, charged[key], before))):
                report = (cap.period, cap.per, name, more) if isinstance(cap, PeriodCap) else more
                run.report(budget.account, budget.prefix + name, report)

    def _findings(self, run: Run, usage: Usage, shared: bool) -> Iterator[Finding]:
        budgets = self._own_caps(run)
        for own in budgets:
            yield from self._judge("run", "The run", fullest(own, usage))
        for budget, name in self._accounts(run):
            budgets.append(cap := budget.cap)
            if not (shared and (used := run.published(budget.account, budget.prefix + name))):
                continue
            if not isinstance(cap, PeriodCap):
                yield from self._judge(budget.label, "The run's session", fullest(cap, used))
            elif (share := fullest(cap, used)).fraction > 1:  # its account warns, or every run of the month would
                when = "Today" if cap.period == "day" else f"This {cap.period}"
                who = f"the run's {cap.per}" if cap.per else "the fleet"
                yield from self._judge(budget.label, f"{when}, {who}", share)
        if run.totals.unpriced_calls and any(cap.usd is not None for cap in budgets):
            yield Finding(
                "A budget in dollars cannot count this run in full, because some of its calls have no price.",
                subject=UNPRICED,
                advice="Give the model a price in the settings, or add a budget in tokens.",
                evidence={"unpriced_calls": run.totals.unpriced_calls},
            )

    def _judge(self, subject: str, who: str, share: Share) -> Iterator[Finding]:
        if share.fraction <= self.warn_at:
            return
        spent = share.fraction > 1
        yield Finding(
            f"{who} has used {share}.",
            self.action if spent else "notify",
            # With no stronger action to tell them apart, the overrun would pass for a repeat of its warning.
            subject=f"{subject} spent" if spent and self.action == "notify" else subject,
            advice="Raise the budget if the work is worth it, or find what made it so expensive.",
            evidence=share.evidence,
            hint="The budget for this task is spent. Finish now with what you have." if spent else "",
        )


def _elapsed(run: Run) -> float:
    """The agent's clock up to its latest span, and ours since."""
    return run.seconds + run.now - run.last_arrival
