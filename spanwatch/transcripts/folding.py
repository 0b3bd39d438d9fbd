"""Puts messages in reading order, and folds those that repeat."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise

from msgspec import Struct

from spanwatch.recording.parts import Speaker
from spanwatch.recording.transcript import RecordedMessage
from spanwatch.transcripts.differences import ComparedText

FEWEST_ROUNDS = 3  # two calls that look alike are ordinary work
LONGEST_CYCLE = 6

# A message alone, or a call with its result and the model's words before it: the place of each among the messages.
TurnPlaces = dict[Speaker, int]


class ChangedText(Struct):
    """Characters of a message that are not as in the first round. In the first round, not as in the next to differ."""

    message: int
    start: int
    end: int


class Round(Struct):
    messages: list[int]  # places among the conversation's messages, in reading order
    same: bool = False  # it says just what the first round says
    differences: list[ChangedText] = []


class Passage(Struct):
    """One turn, or a turn or a cycle of turns that came again and again."""

    rounds: list[Round]

    def places(self) -> list[int]:
        return [place for each in self.rounds for place in each.messages]


def fold(messages: Sequence[RecordedMessage], breaks: Iterable[int] = ()) -> list[Passage]:
    """No passage reaches across one of the places in `breaks`."""
    passages = []
    for start, end in pairwise(sorted({0, *breaks, len(messages)})):
        folder, at = _Folder(messages, range(start, end)), 0
        while at < len(folder.turns):
            rounds = folder.rounds_from(at)
            passages.append(folder.passage(rounds))
            at += sum(map(len, rounds))
    return passages


def _turns(messages: Sequence[RecordedMessage], places: range) -> list[TurnPlaces]:
    """A result joins its call, unless someone spoke between them, as a sub-agent does."""
    turns: list[TurnPlaces] = []
    waiting: dict[int | None, TurnPlaces] = {}  # by the place of its call
    for place in places:
        message = messages[place]
        turn: TurnPlaces | None = None
        if message.role == "result":
            turn = waiting.pop(message.call, None)
        elif message.role != "call":
            waiting.clear()
        elif turns and messages[place - 1].role == "model" and not messages[place - 1].failed:
            turn = turns[-1]
        if turn is None:
            turns.append(turn := {})
        turn[message.role] = place
        if message.role == "call":
            waiting[place] = turn
    return turns


class _Folder:
    def __init__(self, messages: Sequence[RecordedMessage], places: range) -> None:
        self.turns = _turns(messages, places)
        self._messages = messages
        self._compared = cache(ComparedText)

    def rounds_from(self, at: int) -> list[list[TurnPlaces]]:
        """The repetition that reaches furthest from this turn, or else the turn alone."""
        best = [self.turns[at : at + 1]]
        for length in range(1, LONGEST_CYCLE + 1):
            rounds = [first := self.turns[at : at + length]]
            for start in range(at + length, len(self.turns) - length + 1, length):
                if not all(map(self._repeats, following := self.turns[start : start + length], first)):
                    break
                rounds.append(following)
            if len(rounds) >= FEWEST_ROUNDS and len(rounds) * length > sum(map(len, best)):
                best = rounds
        return best

    def _repeats(self, turn: TurnPlaces, first: TurnPlaces) -> bool:
        """The words before a call may be anything. Of a call and its result, one is the same or both are alike."""
        own, theirs = self._substance(turn), self._substance(first)
        if list(map(_shape, own)) != list(map(_shape, theirs)):
            return False
        texts = [(one.text, two.text) for one, two in zip(own, theirs, strict=True)]
        known = [(one, two) for one, two in texts if one is not None and two is not None]
        if any(one == two for one, two in known):
            return True
        return bool(known) and all(self._compared(one).is_like(self._compared(two)) for one, two in known)

    def _substance(self, turn: TurnPlaces) -> list[RecordedMessage]:
        return [self._messages[place] for role, place in turn.items() if role != "model" or len(turn) == 1]

    def passage(self, rounds: list[list[TurnPlaces]]) -> Passage:
        first, said = rounds[0], self._said(rounds[0])
        contrast = next((turns for turns in rounds if self._said(turns) != said), first)
        later = (Round(_places(turns), self._said(turns) == said, self._compare(turns, first)) for turns in rounds[1:])
        # What later rounds add is marked there, and the words that lead up to a first call are no news.
        spoken = {turn.get("model") for turn in first if "call" in turn}
        replaced = [one for one in self._compare(first, contrast) if one.end > one.start and one.message not in spoken]
        return Passage([Round(_places(first), False, replaced), *later])

    def _said(self, turns: list[TurnPlaces]) -> list[str | None]:
        return [self._messages[place].text for place in _places(turns)]

    def _compare(self, turns: list[TurnPlaces], others: list[TurnPlaces]) -> list[ChangedText]:
        return [
            ChangedText(place, *stretch)
            for turn, other in zip(turns, others, strict=True)
            for role, place in turn.items()
            for stretch in self._text(place).differences_from(self._text(other.get(role)))
        ]

    def _text(self, place: int | None) -> ComparedText:
        return self._compared("" if place is None else self._messages[place].text or "")


def _shape(message: RecordedMessage) -> object:
    return message.role, message.tool, message.actor, message.failed


def _places(turns: list[TurnPlaces]) -> list[int]:
    return [place for turn in turns for place in turn.values()]
