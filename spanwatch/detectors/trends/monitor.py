"""The signs of one agent, tool or model: it finds which have got worse, since when, and why."""

from collections.abc import Iterable
from math import exp

from msgspec import Struct
from msgspec.structs import replace

from spanwatch.detectors.base import DAY
from spanwatch.detectors.run import VERSIONS
from spanwatch.detectors.trends import samples
from spanwatch.detectors.trends.change import Change, Ending
from spanwatch.detectors.trends.samples import BLOCK, Labels, Reading, Sign, Tally, ended_by, key_of, summed
from spanwatch.detectors.trends.trend import SMALL_STEP, Trend

# A value of these labels is a release if it first appears after so many samples. A rare model takes long to show.
RELEASED_AFTER = dict.fromkeys(VERSIONS, 20) | {"model": 200}
YOUNG = 250  # the samples for which a release is compared with what came before it
LEAST_USD = 1.0  # until a rise has cost this much, it must come with a release or last a day
MOST_RELEASES = 32
MOST_CHANGES = 3  # of one subject, each worse than the last
# A cause is named if its samples alone explain a rise this well, where all samples since the rise began count as 1.
RELEASE_FIT, PART_FIT = 0.9, 1.15
RELEASE_CREDIT = 3.0  # evidence: a release is a likelier moment for a change than any other


class Release(Struct, array_like=True):
    since: float
    first: int  # the monitor's samples before it
    trials: dict[str, Tally | None] | None  # while it is young, its samples of each sign that is still in doubt
    samples: int = 0
    last: int = 0


class Monitor(Struct, array_like=True):
    samples: int = 0
    trends: dict[str, Trend] = {}
    releases: dict[int, Release] = {}
    changes: list[Change] = []

    def add(self, now: float, readings: list[Reading], labels: Labels, weight: float = 1.0) -> list[Change]:
        """Take in one run or call. Returns the changes that there is news of."""
        young = self._young_releases(now, labels) if labels else {}
        self.samples += 1
        trends, suspects, moment = self.trends, [], weight * now
        for sign, value, amount in readings:
            if (trend := trends.get(sign.name)) is None:
                trend = trends[sign.name] = Trend.starting(sign, now)
            block = trend.blocks[-1]
            if block.samples >= trend.room:
                block = trend.next_block(sign, now, self._raised(sign))
            # As `block.add`, which would cost each sign of each run a call.
            block.samples += 1
            block.weight += weight
            block.times += moment
            if amount:
                block.amount += amount
                block.total += weight * value
                block.squares += weight * value * value
            if value > trend.line or trend.rise is not None:
                trend.weigh(sign, now, value, amount, weight, labels)
                if trend.score >= trend.limit:
                    suspects.append(sign)
            if young and _try(young, sign, now, value, amount, weight) and sign not in suspects:
                suspects.append(sign)
        if not (suspects or self.changes):
            return []
        for change in self.changes:
            change.follow(trends[change.sign], now, readings, labels, weight)
        for sign in suspects:
            self._judge(sign, now, [each for each, _, _ in readings if each.subject == sign.subject], labels, young)
        news = [change for change in reversed(self.changes) if change.has_news(now)]
        for change in news:
            change.said_at, change.said_samples = now, change.samples
            if change.ending:
                self.end(change, change.ending)
        return news

    def is_uneasy(self, sign: Sign) -> bool:
        """Something has changed, or this sign may be about to. Its samples then say nothing of what is usual."""
        trend = self.trends.get(sign.name)
        return bool(self.changes or (trend and trend.score > trend.limit / 2))

    def end(self, change: Change, ending: Ending) -> None:
        """What is usual is again what came before the change, or else it is the change itself."""
        change.ending = ending
        self.changes.remove(change)
        for name in change.after:
            trend = self.trends[name]
            if ending == "recovered":
                series = change.series[name]
                series += [block for block in trend.blocks if block.start > series[-1].middle and change.missed]
                trend.blocks = ended_by(trend.blocks, change.since) or [change.before[name]]
            else:
                trend.blocks = change.series[name]
            self._start_afresh(name)
        if change.released and change.missed:  # it was taken back, and is new again if it returns
            for name, value in change.cause.items():
                self.releases.pop(key_of(name, value), None)

    def past_bound(self, sign: Sign, now: float, bound: float, calls: Tally) -> Change:
        """These calls show a share that is too high, whatever is usual."""
        before = Tally(calls.start, 1, bound, 1.0, bound, bound, calls.start)
        change = Change(sign.name, sign.subject, 1, calls.start, {sign.name: before}, {sign.name: calls})
        change.bound, change.said_at, change.said_samples = bound, now, calls.samples
        self._open(change, [sign], [])
        return change

    def begin_at_zero(self, sign: Sign, like: str, since: float) -> None:
        """Add a sign that has been zero in each sample of another one since that time."""
        known = self.trends[like].blocks if like in self.trends else []
        blocks = [_zeroed(block) for block in known if block.start >= since]
        if not blocks:
            return
        trend = self.trends[sign.name] = Trend.starting(sign, since)
        trend.blocks = blocks
        trend.learn_usual(sign, None)
        for release in self.releases.values():
            if release.trials is not None:
                trial = release.trials.get(like)
                release.trials[sign.name] = _zeroed(trial) if trial and trial.start >= blocks[0].start else None

    def turn_over(self) -> None:
        """From now on, each value has the opposite sign."""
        for change in self.changes[::-1]:
            self.end(change, "accepted")
        for name, trend in self.trends.items():
            trend.blocks = [replace(block, total=-block.total) for block in trend.blocks]
            self._start_afresh(name)

    def forget(self, keys: set[int]) -> bool:
        """Returns whether it knew any of these labels."""
        known = samples.drop_keys(keys, self.releases, *(trend.parts or {} for trend in self.trends.values()))
        blamed = [change for change in self.changes if samples.has_key(change.cause, keys)]
        for change in blamed:
            change.cause, change.released = {}, False
        return known or bool(blamed)

    def _young_releases(self, now: float, labels: Labels) -> dict[str, Release]:
        young, releases = {}, self.releases
        for name in RELEASED_AFTER:
            if (value := labels.get(name)) is None:
                continue
            if (release := releases.get(key := key_of(name, value))) is None:
                if len(releases) >= MOST_RELEASES:
                    del releases[min(releases, key=lambda each: releases[each].last)]
                is_new = self.samples >= RELEASED_AFTER[name]
                release = releases[key] = Release(now, self.samples, {} if is_new else None)
            release.last = self.samples
            if release.trials is not None:
                release.samples += 1
                if release.samples <= YOUNG:
                    young[name] = release
                else:
                    release.trials = None
        return young

    def _raised(self, sign: Sign) -> Tally | None:
        """The level of the sign's latest change, from which it may yet get worse."""
        for change in reversed(self.changes):
            if sign.name in change.after:
                return change.after[sign.name]
        return None

    def _judge(self, sign: Sign, now: float, family: list[Sign], labels: Labels, young: dict[str, Release]) -> None:
        trend = self.trends[sign.name]
        numbers = {change.number for change in self.changes if change.subject == sign.subject}
        if len(numbers) >= MOST_CHANGES or not trend.usual:
            return
        risen = trend.has_risen(sign, now)
        change = self._released(sign, risen, family, labels, young) or (risen and self._risen(sign, family, labels))
        if not change or not _matters(sign, family, change, now):
            return
        change.number = max(numbers, default=0) + 1
        self._open(change, family, young.values())

    def _open(self, change: Change, family: list[Sign], young: Iterable[Release]) -> None:
        change.series = {name: [replace(after)] for name, after in change.after.items()}
        self.changes.append(change)
        for sign in family:
            self.trends[sign.name].unlearn()
            self.trends[sign.name].learn_usual(sign, change.after.get(sign.name))
            _end_trials(sign.name, young)

    def _released(
        self, sign: Sign, risen: bool, family: list[Sign], labels: Labels, young: dict[str, Release]
    ) -> Change | None:
        """The change, if a young release is worse, or explains why the sign has risen."""
        trend = self.trends[sign.name]
        for release in sorted(young.values(), key=lambda release: -release.first):
            if not (trials := release.trials) or not (trial := trials.get(sign.name)):
                continue
            before = trend.before(sign, trial)
            if not (trend.is_worse(sign, before, trial) or (risen and before.samples >= BLOCK)):
                continue
            own, whole = trend.gain_over_rise(sign, trial, before)
            parts = [part for key, part in (trend.parts or {}).items() if self.releases.get(key) is not release]
            best = max([whole, *(trend.gain_over_rise(sign, part, before)[0] / PART_FIT for part in parts)])
            if own + RELEASE_CREDIT < RELEASE_FIT * best:
                if own < whole / 2:  # its first samples were good, so something else has happened since
                    trials[sign.name] = None
                continue
            tried = {each: tally for each in family if (tally := trials.get(each.name))}
            after = {each.name: tally for each, tally in tried.items()}
            befores = {each.name: self.trends[each.name].before(each, tally) for each, tally in tried.items()}
            cause = {name: labels[name] for name, other in young.items() if other.first == release.first}
            others = self.samples - release.first - release.samples
            return Change(sign.name, sign.subject, 0, release.since, befores, after, cause, True, others)
        return None

    def _risen(self, sign: Sign, family: list[Sign], labels: Labels) -> Change | None:
        """The change, unless its cause is not among these labels: only a sample that has it can name it."""
        trend = self.trends[sign.name]
        assert trend.rise and trend.usual
        gains = {key: trend.gain_over_rise(sign, part, trend.usual) for key, part in (trend.parts or {}).items()}
        fits = {key: own / max(whole, 1.0) for key, (own, whole) in gains.items()}
        best = max([PART_FIT, *fits.values()])
        cause = {name: value for name, value in labels.items() if fits.get(key_of(name, value)) == best}
        if best > PART_FIT and not cause:
            return None
        trend.sharpen(sign)
        since = trend.rise.start
        change = Change(sign.name, sign.subject, 0, since, {}, {}, cause)
        for each in family:
            blocks = self.trends[each.name].blocks
            before = self._raised(each) or summed(ended_by(blocks, since))
            after = summed(block for block in blocks if block.start >= since)
            if before.samples and after.samples:
                change.before[each.name], change.after[each.name] = replace(before), after
        change.before[sign.name], change.after[sign.name] = trend.usual, trend.rise
        return change

    def _start_afresh(self, name: str) -> None:
        """The sign's blocks have changed, so what was worked out from them no longer holds."""
        trend = self.trends[name]
        trend.unlearn()
        trend.wander.window = trend.wander.previous = None
        _end_trials(name, self.releases.values())


def _end_trials(name: str, releases: Iterable[Release]) -> None:
    for release in releases:
        if release.trials is not None:
            release.trials[name] = None


def _try(young: dict[str, Release], sign: Sign, now: float, value: float, amount: float, weight: float) -> bool:
    """Add a sample to the trials of these releases. Returns whether it is time to look at one."""
    due = False
    for release in young.values():
        assert release.trials is not None
        if trial := release.trials.setdefault(sign.name, Tally(now)):
            trial.add(now, value, amount, weight)
            due = due or (bool(value) if sign.unit == "share" else trial.samples % (BLOCK // 2) == 0)
    return due


def _matters(sign: Sign, family: list[Sign], change: Change, now: float) -> bool:
    """The tests use logarithms, but people see averages and pay in dollars."""
    if sign.unit in ("share", "score"):
        return True
    for each in family:
        if each.unit == "usd" and each.name in change.after and not change.released:
            extra = change.after[each.name].amount - change.before[each.name].average * change.after[each.name].samples
            if extra < LEAST_USD and now - change.since < DAY:
                return False
    least = exp(sign.least * (1 if sign.hours and not change.released else SMALL_STEP))
    return any(change.growth(each.name) >= least for each in family if each.title)


def _zeroed(tally: Tally) -> Tally:
    return Tally(tally.start, tally.samples, weight=tally.weight, times=tally.times)
