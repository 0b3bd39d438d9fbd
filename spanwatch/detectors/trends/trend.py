"""One sign over time: its usual level, and a cumulative sum of the evidence that it has risen."""

from math import exp, inf, log, sqrt

from msgspec import Struct
from msgspec.structs import replace

from spanwatch.detectors.base import DAY, HOUR, WEEK
from spanwatch.detectors.trends.samples import BLOCK, Labels, Sign, Tally, ended_by, key_of, summed, thinned

# Evidence is the logarithm of the odds for a rise.
ODDS = 10.0
ODDS_A_SAMPLE = ODDS / 3.5  # the most that one sample adds or takes away
RELEASE_ODDS = 7.5  # less, since a release is one moment to test, and a likely one
SMALL_STEP_ODDS, LARGE_STEP_ODDS = 5.5, 3.0  # for a level. Wander takes small steps far more often than large ones
SMALL_STEP, LARGE_STEP = 0.65, 1.35  # times the least rise that matters
FEWEST_BAD = 4  # samples of a release
ALIKE = 1.3  # runs of one session or tenant are alike, so a mean of them varies this much more
BUSY = 1000  # samples a week. Beyond that there are more chances of a fluke, so it takes more evidence
BLIP = 0.0005  # of a day's samples: no more than these going wrong is not worth a message

MEMORY = WEEK  # and at least this many samples:
FEWEST_KEPT = 200
LAG = 1.75 * DAY  # what is usual leaves out so much of the latest time, or it would follow a slow drift
WINDOW = 6 * HOUR  # wander is how far the mean of one such window is from that of the next
WANDER_WINDOWS, PRIOR_WINDOWS = 28, 3
WANDERS = 1.5  # the usual range reaches this many times the wander above the mean
LASTING_WANDERS = 0.9  # or this many, for a rise that must also last
LARGE_WANDERS = 2.3  # a rise of this many, and the least that matters, must last the sign's hours
LEAST_SPREAD = 0.1  # of a logarithm, or twice that of a score as a share of its mean
LEAST_SHARE, MOST_SHARE = 0.002, 0.99
LEAST_ODDS_RATIO = 2.5
PASS_WEIGHT = 1 / 4  # a score may be pass or fail, and then a pass does not make up for a failure
WANDER_REACH = 1.5  # two moments far apart differ by this many times the variance between two windows
AVERAGING_WINDOWS = 3  # over this many, half of the wander's variance averages out
STEP_SAMPLES = 25  # chance moves a share as far as it moves the mean of this many samples
BLOCK_SECONDS, BLOCKS_OF_USUAL = 300, 40  # a busy sign's block fills in that time, if what is usual fills that many
SAMPLES_A_SKIP, MOST_SKIPS = 100, 10  # for this many samples known, what is usual waits one more block to be learned
MOST_PARTS = 40  # labels that a rise keeps apart
RECENT_BLOCKS = 5  # what is usual for a sudden sign


class Wander(Struct, array_like=True, gc=False):
    variance: float
    windows: int = PRIOR_WINDOWS
    window: Tally | None = None
    previous: Tally | None = None

    def learn(self, block: Tally, now: float, within: float, most: float) -> None:
        window = self.window = self.window.plus(block) if self.window else block
        if now - window.start < WINDOW or window.weight < BLOCK / 2:
            return
        if previous := self.previous:
            # One step, such as a release, must not pass for wander.
            moved = min(abs(window.mean - previous.mean), most)
            by_chance = within * (1 / window.weight + 1 / previous.weight)
            self.windows = min(self.windows + 1, WANDER_WINDOWS)
            self.variance += (moved**2 - by_chance - self.variance) / self.windows
        self.previous, self.window = window, None

    @property
    def size(self) -> float:
        return sqrt(max(self.variance, 0.0))

    def within(self, seconds: float) -> float:
        """How far apart two moments that far apart usually are."""
        return self.size * sqrt(WANDER_REACH * (1 - exp(-abs(seconds) / WINDOW)))


class Trend(Struct, array_like=True):
    blocks: list[Tally]  # the last is being filled
    wander: Wander
    variance: float = 0.0  # between samples that are close in time
    usual: Tally | None = None
    normal: float = 0.0  # the top of the usual range
    worse: float = 0.0  # the lowest level that would matter
    score: float = 0.0
    rise: Tally | None = None  # the samples since the score was zero
    parts: dict[int, Tally] | None = None  # the same, for each label
    alarmed_at: float = 0.0  # when the score first reached its limit in this rise
    limit: float = ODDS
    line: float = inf  # a value above this begins a rise
    room: int = BLOCK  # for samples in the last block
    learned: int = 0  # blocks since `usual` was worked out

    @classmethod
    def starting(cls, sign: Sign, now: float) -> "Trend":
        return cls([Tally(now)], Wander(sign.wander**2))

    def evidence(self, sign: Sign, value: float, low: float, high: float) -> float:
        """How much a sample speaks for the level being `high`, and not `low`."""
        if sign.unit == "share":
            return value * log(high / low) + (1 - value) * log((1 - high) / (1 - low))
        return (value - (low + high) / 2) * (high - low) / self.variance

    def bounded_evidence(self, sign: Sign, value: float, low: float, high: float) -> float:
        """No one sample decides."""
        least = -ODDS_A_SAMPLE * (PASS_WEIGHT if sign.unit == "score" else 1)
        return max(least, min(self.evidence(sign, value, low, high), ODDS_A_SAMPLE))

    def gain(self, sign: Sign, tally: Tally, level: float) -> float:
        """How much better these samples are explained by a level of their own."""
        return tally.weight * self.evidence(sign, tally.mean, level, _level(sign, tally))

    def gain_over_rise(self, sign: Sign, samples: Tally, before: Tally) -> tuple[float, float]:
        """How well these samples alone explain a change from `before`, and how well all of the rise's samples do."""
        level = _level(sign, before)
        own, whole = (self.gain(sign, one, level) if one and one.mean > level else 0.0 for one in (samples, self.rise))
        return own, whole

    def weigh(self, sign: Sign, now: float, value: float, amount: float, weight: float, labels: Labels) -> None:
        """Add a sample to the rise. It is tested against a level as bad as the rise has been so far."""
        rise = self.rise = self.rise or Tally(now)
        high = max(self.worse, (rise.total + self.worse * BLOCK / 2) / (rise.weight + BLOCK / 2))
        self.score = min(self.score + weight * self.bounded_evidence(sign, value, self.normal, high), self.limit)
        # A faint rise that outgrows the history behind it shows only that the history was too short.
        is_faint = self.usual and not self.alarmed_at and rise.samples > 2 * self.usual.samples
        if self.score <= 0 or is_faint:
            self.calm()
            return
        rise.add(now, value, amount, weight)
        if self.score == self.limit and not self.alarmed_at:
            self.alarmed_at = now
        parts = self.parts = self.parts or {}
        for name in sign.suspects:
            if name in labels and ((key := key_of(name, labels[name])) in parts or len(parts) < MOST_PARTS):
                parts.setdefault(key, Tally(now)).add(now, value, amount, weight)

    def calm(self) -> None:
        self.score, self.rise, self.parts, self.alarmed_at = 0.0, None, None, 0.0

    def unlearn(self) -> None:
        self.usual, self.line, self.room = None, inf, BLOCK
        self.calm()

    def has_risen(self, sign: Sign, now: float) -> bool:
        rise = self.rise
        if rise is None or self.score < self.limit:
            return False
        bad = rise.total if sign.unit == "share" else rise.samples
        if bad < max(sign.fewest, BLIP * sum(block.samples for block in self.blocks if block.start >= now - DAY)):
            return False
        # Wander averages out, so a rise that is half as large must last four times as long.
        assert self.usual
        large = LARGE_WANDERS * self.wander.size + sign.least
        lasted = min(now - self.alarmed_at, 2 * (rise.middle - rise.start))  # one burst of samples does not last
        return not sign.hours or lasted * max(rise.mean - self.usual.mean, 0.0) ** 2 >= sign.hours * HOUR * large**2

    def sharpen(self, sign: Sign) -> None:
        """A rise may have begun by chance, before the change did. Let it begin where that explains it best."""
        assert self.rise and self.usual
        later = Tally(0)
        for block in reversed(self.blocks):
            if block.start <= self.rise.start:
                break
            later = block.plus(later)
            own, whole = self.gain_over_rise(sign, later, self.usual)
            if own > whole + 1 and later.samples >= BLOCK / 2:
                self.rise = later

    def before(self, sign: Sign, trial: Tally) -> Tally:
        """The latest samples that are not a release's. A level wanders, so older ones may only add doubt."""
        since = summed(block for block in self.blocks if block.start > trial.start)
        control = since.plus(trial, -1)
        for block in reversed(self.blocks):
            if block.start > trial.start:
                continue
            longer = block.plus(control)
            if control.weight >= 2 * FEWEST_KEPT or (
                sign.unit != "share"
                and control.weight >= sign.warm_up
                and self._doubt(longer, trial) > self._doubt(control, trial)
            ):
                break
            control = longer
        return control

    def is_worse(self, sign: Sign, before: Tally, after: Tally) -> bool:
        """Whether a release is worse than what came before it, by more than chance and wander explain."""
        gap = after.mean - before.mean
        if before.samples < sign.warm_up or before.weight < BLOCK or after.weight < BLOCK / 2 or gap <= 0:
            return False
        if sign.unit == "share":
            both = _possible(before.plus(after).mean)
            matters = gap > sign.least * (1 - before.mean) + WANDERS * self.wander.size
            evidence = self.gain(sign, before, both) + self.gain(sign, after, both)
            return matters and after.total >= max(sign.fewest, FEWEST_BAD) and evidence > RELEASE_ODDS
        step = gap / (sign.least * sqrt(self.variance) if sign.unit == "score" else sign.least)
        odds = LARGE_STEP_ODDS if step > LARGE_STEP and sign.wander else SMALL_STEP_ODDS
        return after.samples >= BLOCK and step > SMALL_STEP and gap**2 / (2 * self._doubt(before, after)) > odds

    def _doubt(self, before: Tally, after: Tally) -> float:
        """The variance of the gap between two levels, if nothing has changed."""
        by_chance = max(self.variance, after.variance) / max(after.weight, 1) + self.variance / max(before.weight, 1)
        windows = 2 * (after.middle - after.start) / WINDOW  # over several, wander averages out
        wander = self.wander.within(after.middle - before.middle)
        return ALIKE * by_chance + wander**2 / (1 + windows / AVERAGING_WINDOWS)

    def next_block(self, sign: Sign, now: float, raised: Tally | None) -> Tally:
        """Learn from the block that is full, and begin another. `raised` is the level of an open change."""
        blocks = self.blocks
        full = blocks[-1]
        if sign.unit != "share" and full.weight > 1:
            floor = LEAST_SPREAD * (abs(full.mean) / 2 if sign.unit == "score" else 1)
            known = min(len(blocks), 2 * BLOCK) if self.variance else 1
            self.variance += (max(full.variance, floor**2, 1e-18) - self.variance) / known
        if not raised and sign.unit == "share":
            within = self.normal * (1 - self.normal)
            self.wander.learn(full, now, within, 2 * (sign.least + 2 * sqrt(within) / sqrt(STEP_SAMPLES)))
        elif not raised:
            self.wander.learn(full, now, self.variance, 1.0)
        blocks = self.blocks = thinned(blocks)
        if len(blocks) > 1 and blocks[1].start < now - MEMORY and summed(blocks[1:]).samples >= FEWEST_KEPT:
            del blocks[0]
        blocks.append(Tally(now))
        # To save time, a busy sign has larger blocks, and a well-known one is learned less often.
        known = self.usual.samples if self.usual else 0
        filled_in = max(now - full.start, 1e-3)
        self.room = max(BLOCK, int(min(known / BLOCKS_OF_USUAL, full.samples * BLOCK_SECONDS / filled_in)))
        self.learned += 1
        if raised or sign.sudden or self.learned >= MOST_SKIPS or self.learned * SAMPLES_A_SKIP >= known:
            self.learn_usual(sign, raised)
        return blocks[-1]

    def learn_usual(self, sign: Sign, raised: Tally | None) -> None:
        """Samples are learned only once they prove ordinary, so that a rise cannot hide itself."""
        if not sign.tested:
            return
        usual, self.learned = raised or self._ordinary(sign), 0
        if usual.samples < sign.warm_up or not (self.variance or sign.unit == "share"):
            return
        self.usual = replace(usual)
        self.limit = ODDS + log(max(usual.samples / BUSY, 1.0))
        wander = self.wander.within(self.blocks[-1].start - usual.middle) if sign.sudden else self.wander.size
        self.normal, self.worse = self.range_above(sign, usual, wander * (LASTING_WANDERS if sign.hours else WANDERS))
        self.line = (self.normal + self.worse) / 2

    def _ordinary(self, sign: Sign) -> Tally:
        latest = self.blocks[-1].start
        blocks = ended_by(self.blocks, self.rise.start if self.rise else latest)
        if sign.sudden:
            return summed(blocks[-RECENT_BLOCKS:])
        lag = min(max(latest - self.blocks[0].start - LAG, 0.0), LAG)
        settled = summed([block for block in blocks if block.start <= latest - lag])
        return settled if settled.samples >= 2 * sign.warm_up else summed(blocks)

    def range_above(self, sign: Sign, usual: Tally, margin: float) -> tuple[float, float]:
        """The top of what is usual, and the lowest level that matters. A short history may have been lucky."""
        if sign.unit == "share":
            lucky = 1 + sqrt(max(usual.total, 0)) / 2
            normal = min(_possible((usual.total + lucky) / (usual.weight + 2) + margin), MOST_SHARE)
            odds = LEAST_ODDS_RATIO * normal / (1 - normal)
            return normal, max(normal + sign.least * (1 - normal), odds / (1 + odds))
        spread = sqrt(self.variance)
        normal = usual.mean + margin + spread / sqrt(usual.weight + 1)
        return normal, normal + sign.least * (spread if sign.unit == "score" else 1)


def _level(sign: Sign, tally: Tally) -> float:
    return _possible(tally.mean) if sign.unit == "share" else tally.mean


def _possible(share: float) -> float:
    return min(max(share, LEAST_SHARE), 1 - LEAST_SHARE)
