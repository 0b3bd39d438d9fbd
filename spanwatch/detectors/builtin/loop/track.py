"""A row of turns: one agent's calls, a run's model replies, or its handoffs."""

from msgspec import Struct

from spanwatch.detectors.builtin.loop.habits import Habit
from spanwatch.detectors.builtin.loop.settings import LoopSettings, Treatment
from spanwatch.detectors.builtin.loop.signs import Sign
from spanwatch.detectors.builtin.loop.streak import Streak, Turn
from spanwatch.detectors.run import Run

SHOWN_SPANS = 5
TOOLS = 100  # that one run teaches about


class Standards(Struct, gc=False):
    """What turns are held to."""

    settings: LoopSettings
    run: Run
    most_repeats: dict[str, int]  # by tool: what this run will teach

    def treatment(self, tool: str) -> Treatment | None:
        return self.settings.treatment(tool) if self.settings.tools else None

    def note_repeats(self, tool: str, repeats: int) -> None:
        if tool in self.most_repeats or len(self.most_repeats) < TOOLS:
            self.most_repeats[tool] = max(repeats, self.most_repeats.get(tool, 0))


class Track(Struct, array_like=True, gc=False):
    before: Streak | None = None  # this turn
    now: Streak | None = None
    turn: Turn | None = None
    turns: int = 0
    calls: int = 0  # in this turn
    earlier_calls: int = 0  # in the one before
    span_ids: list[str] = []  # of the latest repeats

    def add(self, turn: Turn, span_id: str, standards: Standards, begins: bool = True) -> None:
        """Take a new turn, or without `begins` one more call of the present one."""
        if begins:
            self._end_turn(standards)
        self.calls += 1
        if not begins and self.turn and not _outweighs(turn.sign, self.turn.sign):
            return
        before, self.turn = self.before or Streak(), turn
        if turn.sign.is_new:
            self.now = before.after_news(turn.sign)
            return
        self.now = before.after_repeat(turn, Habit.of(standards.run, turn.tool), standards.settings)
        earlier = self.span_ids[1 - SHOWN_SPANS :] if before.repeats or turn.earlier_failures > 1 else []
        self.span_ids = [*earlier, span_id]

    def _end_turn(self, standards: Standards) -> None:
        self.teach(standards)
        self.before, self.earlier_calls, self.calls = self.now, self.calls, 0
        self.turns += 1

    def teach(self, standards: Standards) -> None:
        if self.turn and self.now and self.turn.tool in self.now.repeats:
            standards.note_repeats(self.turn.tool, self.now.repeats[self.turn.tool])

    @property
    def complete(self) -> bool:
        """If the last turn had more calls, this one may yet be saved by a call that is still out."""
        return self.calls >= self.earlier_calls


def _outweighs(sign: Sign, other: Sign) -> bool:
    """A turn is as good as its best call, unless one repeats what must not be repeated."""
    return other is not Sign.DUPLICATE and (sign < other or sign is Sign.DUPLICATE)
