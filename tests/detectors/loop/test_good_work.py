"""Good repetitive work, with made-up names and results in many scripts, is never killed within 28 turns."""

import random
import uuid
from collections.abc import Callable

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.detectors.loop.making import Turn, actions, conversation, run

TURNS = 28
SCRIPTS = {
    "Latin": (0x61, 0x7A),
    "Greek": (0x3B1, 0x3C9),
    "Cyrillic": (0x430, 0x44F),
    "Hebrew": (0x5D0, 0x5EA),
    "Arabic": (0x627, 0x63A),
    "Devanagari": (0x915, 0x939),
    "Thai": (0xE01, 0xE2E),
    "Hiragana": (0x3041, 0x3093),
    "Han": (0x4E00, 0x9FA5),
    "Hangul": (0xAC00, 0xD7A3),
}


class Maker(random.Random):
    script = SCRIPTS["Latin"]

    def word(self) -> str:
        return "".join(chr(self.randint(*self.script)) for _ in range(self.randint(4, 8)))

    def text(self, words: int) -> str:
        return " ".join(self.word() for _ in range(words))

    def tool(self) -> str:
        """Some have the names that make a short result count for more."""
        return self.choice(["", "", "get_", "search_", "lookup_"]) + self.word()

    def id(self) -> str:
        return str(uuid.UUID(int=self.getrandbits(128)))

    def short(self) -> object:
        return self.choice([self.word(), self.text(3), {self.word(): self.word()}, {self.word(): True}, 7, ""])


def robot(make: Maker) -> list[Turn]:
    return [(make.word(), {make.word(): make.word()}, make.short())] * TURNS


def robot_with_a_camera(make: Maker) -> list[Turn]:
    return [(make.word(), make.word(), make.word()), (make.tool(), {}, make.text(80))] * TURNS


def die(make: Maker) -> list[Turn]:
    tool, faces = make.word(), [make.short() for _ in range(make.randint(2, 6))]
    return [(tool, {}, make.choice(faces)) for _ in range(TURNS)]


def queue(make: Maker) -> list[Turn]:
    tool, key, rest = make.tool(), make.word(), {make.word(): make.text(make.choice([1, 80]))}
    as_list = make.random() < 0.5
    items = [{key: make.id(), **rest} for _ in range(TURNS)]
    return [(tool, {}, [item] if as_list else item) for item in items]


def polling(make: Maker) -> list[Turn]:
    status = {make.choice(["status", "state", "stage", "jobStatus", "状态"]): make.choice([make.word(), 1, None])}
    body = status | {make.word(): make.text(make.choice([1, 80]))}
    return [(make.tool(), {"id": 1}, make.choice([body, {make.word(): body}, [body]]))] * TURNS


def look_ups_that_miss(make: Maker) -> list[Turn]:
    tool, key, miss = make.tool(), make.word(), make.text(make.choice([2, 6]))
    ask, failed = make.choice([make.word, make.id, lambda: make.text(2)]), make.choice([(), (True,)])
    return [(tool, {key: ask()}, miss, *failed) for _ in range(TURNS)]


def bulk(make: Maker) -> list[Turn]:
    tool, key, answer = make.tool(), make.word(), make.choice([make.short(), make.text(60)])
    return [(tool, {key: make.choice([number, make.word()])}, answer) for number in range(TURNS)]


def edits_and_checks(make: Maker) -> list[Turn]:
    edit, done, check = make.word(), make.short(), (make.tool(), {}, make.text(80))
    return [turn for _ in range(TURNS) for turn in [(edit, make.text(make.choice([1, 40])), done), check]]


WORKLOADS = [robot, robot_with_a_camera, die, queue, polling, look_ups_that_miss, bulk, edits_and_checks]


@settings(max_examples=150)
@given(st.sampled_from(WORKLOADS), st.sampled_from(list(SCRIPTS)), st.integers(), st.integers(0, 7))
def test_it_is_never_killed(work: Callable[[Maker], list[Turn]], script: str, seed: int, form: int) -> None:
    make = Maker(seed)
    make.script = SCRIPTS[script]
    turns = work(make)[:TURNS]
    assert "kill" not in actions(run(*turns) if form else conversation(turns))
