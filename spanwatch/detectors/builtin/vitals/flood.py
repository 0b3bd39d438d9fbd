"""Counts an agent's runs by session and by tenant, so that no one of them speaks for the agent or floods it unseen."""

from math import exp, inf

from msgspec import Struct

from spanwatch.common.figures import number
from spanwatch.detectors.base import DAY, HOUR, WEEK
from spanwatch.detectors.finding import Chart, Finding
from spanwatch.detectors.run import Fleet, only
from spanwatch.detectors.trends.change import Ending
from spanwatch.detectors.trends.samples import LONGEST_NAME, Labels, drop_keys, has_key, key_of, named
from spanwatch.detectors.trends.wording import about, closing, rounded, since

SUBJECT = "flood"
SENDERS = ("session", "tenant")
ROUND = 40  # runs are counted in rounds of this many
SAY = 2  # a session's runs in two rounds that count as evidence, so that one user's retries are no rise in crashes
WARM_UP, MEMORY = 3, 200  # rounds
# A burst is this many runs in about an hour beyond the sender's usual share, if they are this share of all runs, and
# this many times its usual.
BURST_RUNS, BURST_SHARE, BURST_TIMES = 25, 0.2, 3.0
FLOOD_RUNS = 75
BEYOND_PRECEDENT = 1.6  # a flood is also this many times any burst that has been seen twice
MOST_SENDERS, MOST_BURSTS, MOST_POINTS = 32, 16, 40
ERASED = -1  # the key of no sender
LOOK_SECONDS = 300.0


class Burst(Struct, array_like=True):
    dimension: str
    key: int
    since: float
    usual: float  # the sender's runs in an hour
    height: float  # the most that it has been above that
    runs: int
    usd: float = 0.0  # of its latest run, then a running mean
    points: list[tuple[float, float]] = []
    is_flood: bool = False


class Sender(Struct, array_like=True):
    dimension: str
    hourly: float = 0.0  # its runs, each of which fades in an hour
    share: float = 0.0  # its usual share of all runs
    peak: float = 0.0  # the most that `hourly` has been outside a burst
    burst: Burst | None = None


class Senders(Struct, array_like=True):
    round: dict[str, dict[int, int]] = {}  # by dimension, the runs of each sender
    round_runs: int = 0
    rounds: int = 0
    counted_at: float = 0.0
    sessions: dict[int, int] = {}  # those of the last round. If there was only one, it is all that the agent has
    hourly: float = 0.0
    known: dict[int, Sender] = {}
    bursts: list[Burst] = []  # the highest that are over, the highest first
    flooder: int = 0
    names: Labels = {}  # the flooder's

    @property
    def patience(self) -> float:
        return LOOK_SECONDS if self.flooder else inf

    def add(self, fleet: Fleet, labels: Labels, usd: float | None, findings: list[Finding]) -> float | None:
        """Count a run. Returns its weight as evidence, or None if it is part of a flood."""
        weight: float | None = 1.0
        for dimension in SENDERS:
            if dimension not in labels:
                continue
            key, counts = key_of(dimension, labels[dimension]), self.round.setdefault(dimension, {})
            runs = counts[key] = counts.get(key, 0) + 1
            if dimension == "session" and runs + self.sessions.get(key, 0) > SAY and len(self.sessions) != 1:
                weight = 0.0
            if (sender := self.known.get(key)) and (burst := sender.burst):
                burst.runs += 1
                burst.usd += ((usd or 0.0) - burst.usd) / (BURST_RUNS if burst.usd else 1)
                if burst.is_flood and not self.flooder:  # only now is its name known
                    # A session's user is kept too, so that erasing them reaches it.
                    self.flooder = key
                    self.names = only(labels, (*SENDERS, "user") if dimension == "session" else (dimension,))
                    findings.append(self._finding(fleet, burst))
                if key == self.flooder:
                    weight = None
        self.round_runs += 1
        if self.round_runs >= ROUND:
            findings += self._end_round(fleet)
        return weight

    def listen(self, fleet: Fleet) -> list[Finding]:
        """A flood's end brings no runs."""
        return self._end_round(fleet) if self.flooder else []

    def accept(self, fleet: Fleet, subject: str, why: Ending = "accepted") -> list[Finding]:
        if subject != SUBJECT or not self.flooder:
            return []
        if (sender := self.known.get(self.flooder)) and sender.burst:
            self.bursts = [sender.burst, sender.burst, *self.bursts]
            sender.burst, sender.share = None, sender.hourly / self.hourly
        return [self._end(fleet, why, "Such traffic is no longer a flood.")]

    def forget(self, keys: set[int]) -> bool:
        """Returns whether it knew any of these senders."""
        if has_key(self.names, keys):
            self.names, self.flooder, keys = {}, ERASED, keys | {self.flooder}
        known = drop_keys(keys, self.known, self.sessions, *self.round.values())
        bursts, self.bursts = self.bursts, [burst for burst in self.bursts if burst.key not in keys]
        return known or len(bursts) != len(self.bursts)

    def _end_round(self, fleet: Fleet) -> list[Finding]:
        began = self.counted_at or fleet.now
        self._count_round(fleet.now - began)
        self.counted_at = fleet.now
        for key, sender in self.known.items():
            if sender.burst or sender.hourly >= BURST_RUNS:
                self._follow(key, sender, began, fleet.now)
        if len(self.known) > MOST_SENDERS:
            kept = sorted(self.known.items(), key=lambda item: -item[1].share - item[1].hourly / self.hourly)
            self.known = dict(kept[: MOST_SENDERS * 3 // 4])
        if not self.flooder:
            return []
        if not (flooder := self.known.get(self.flooder)) or not flooder.burst:
            return [self._end(fleet, "recovered", "The flood is over.")]
        if fleet.now - flooder.burst.since >= WEEK:
            return self.accept(fleet, SUBJECT, "lasted")
        return [self._finding(fleet, flooder.burst)]

    def _count_round(self, seconds: float) -> None:
        fading = exp(-max(seconds, 0.0) / HOUR)
        fresh = (1 - fading) * HOUR / seconds if seconds > 1 else 1.0  # the round's own runs came all through it
        self.hourly = fading * self.hourly + fresh * self.round_runs
        self.rounds += 1
        for dimension, counts in self.round.items():
            for key, runs in counts.items():
                if runs >= BURST_SHARE * ROUND / 2 and key not in self.known:
                    self.known[key] = Sender(dimension)
        for key, sender in self.known.items():
            runs = self.round.get(sender.dimension, {}).get(key, 0)
            sender.hourly = fading * sender.hourly + fresh * runs
            is_usual = not sender.burst and runs <= BURST_TIMES * sender.share * ROUND + ROUND / 2
            if self.round_runs and (is_usual or self.rounds <= WARM_UP):
                sender.share += (runs / self.round_runs - sender.share) / min(self.rounds, MEMORY)
        self.sessions = self.round.get("session", {})
        self.round, self.round_runs = {}, 0

    def _follow(self, key: int, sender: Sender, began: float, now: float) -> None:
        # The others may have stopped for the night, which does not make the one that is left a flood.
        others = max(self.hourly - sender.hourly, BURST_SHARE * self.hourly)
        usual = min(others * sender.share / max(1 - sender.share, 1e-9), sender.hourly)
        excess, burst = sender.hourly - usual, sender.burst
        if burst and excess < burst.height / 2:
            burst.points, sender.burst = [], None
            recent = [each for each in (*self.bursts, burst) if each.since > now - 2 * WEEK]
            self.bursts = sorted(recent, key=lambda each: -each.height)[:MOST_BURSTS]
        elif burst or excess >= max(BURST_RUNS, BURST_SHARE * self.hourly, (BURST_TIMES - 1) * usual):
            burst = burst or Burst(sender.dimension, key, began, usual, 0, round(excess), 0, [(began, usual)])
            sender.burst, burst.height = burst, max(burst.height, excess)
            burst.points = [*burst.points[:: 2 if len(burst.points) >= MOST_POINTS else 1], (now, sender.hourly)]
            precedent = max(self._precedent(key, sender.dimension), sender.peak - usual)
            burst.is_flood = excess >= max(FLOOD_RUNS, BEYOND_PRECEDENT * precedent)
        else:
            sender.peak = max(sender.peak, sender.hourly)

    def _precedent(self, key: int, dimension: str) -> float:
        """The highest burst that has been seen twice from this sender, or from two senders of its kind."""
        seen: set[int] = set()
        for burst in self.bursts:
            if burst.dimension == dimension:
                if seen and (burst.key == key or burst.key not in seen):
                    return burst.height
                seen.add(burst.key)
        return 0.0

    def _finding(self, fleet: Fleet, burst: Burst) -> Finding:
        who = " of ".join(named({name: self.names[name]}) for name in SENDERS if name in self.names)
        hourly = burst.runs * HOUR / max(fleet.now - burst.since, 1.0)
        cost = f", {about(burst.usd * hourly * DAY / HOUR)} a day at this pace" if burst.usd else ""
        return Finding(
            f"{number(burst.usual)} → {number(rounded(hourly))} runs an hour {since(burst.since, fleet.now)}, "
            f"from {who}. About {number(rounded(burst.runs))} runs so far{cost}.",
            subject=SUBJECT,
            title=f"One {burst.dimension} is flooding {fleet.agent[:LONGEST_NAME]} with runs",
            advice="Look for a retry loop or an auto-responder. A budget for each session or tenant would stop it.",
            evidence={"sign": SUBJECT, "before": burst.usual, "after": hourly},
            since=burst.since,
            chart=Chart("Its runs in the past hour", "count", burst.points, 0, burst.usual + BURST_RUNS, burst.since),
            dimensions=self.names,
        )

    def _end(self, fleet: Fleet, ending: Ending, summary: str) -> Finding:
        self.flooder, self.names = 0, {}
        return closing(ending, SUBJECT, f"Traffic of {fleet.agent[:LONGEST_NAME]}", summary, None)
