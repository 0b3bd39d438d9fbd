"""The notation of the tables' phrases, and a quick way to try many phrases on one text.

Texts and phrases are both read as words. In a script without spaces, each character is a word.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial, reduce
from itertools import pairwise
from operator import or_

# A run of letters from an alphabet, or one character of any other script.
LETTER = r"[0-9a-z\u00df-\u00f6\u00f8-\u02af\u0370-\u07ff]"
WORD = rf"{LETTER}++|[^\W_]"
BREAK = "\0"  # stands as a word between two clauses
is_unspaced = re.compile(rf"(?!{LETTER})[^\W_]").match
_TOKENS = re.compile(rf"(?:{WORD})(?:/(?:{WORD}))*+|[()\[\]|*?#:.]").findall
_WILDCARDS = {"*": r"(?:[^ \0:]++ ){0,120}", "?": r"(?:[^ \0:\d]++ )?", "#": r"(?:\d++[km]?b? ){1,3}"}
_MARKS = {"(": "(?:", ")": ")", "[": "(?:", "]": ")?", "|": "|", ":": ": ", ".": "[\0:] "}


class Phrase:
    """A phrase in lower case. It is tried on text in which a space stands before and after each word.

    >>> Phrase("no [matching] result/s (for|in) *", "empty").is_whole(" no results for tea ")
    True
    >>> sorted(Phrase("* (timed out|timeout/s)", "temporary").needs[0])
    ['timed', 'timeout', 'timeouts']
    """

    def __init__(self, notation: str, meaning: str, common: frozenset[str] = frozenset()) -> None:
        self.meaning = meaning
        rarity = self._rarity = partial(_rarity, common)
        self._tokens: list[str] = _TOKENS(notation)
        self.needs = _needs(iter(self._tokens), rarity)  # no text matches without a word from each of these sets
        if not self.needs:
            raise ValueError(f"the phrase {notation!r} needs a word that is not optional")

    @property
    def telling_clues(self) -> set[str]:
        """Its rarest need, with pairs of neighbouring characters, since nearly any one character is in a long text.

        >>> sorted(Phrase("[内容] 已 (截断|省略)", "cut").telling_clues)
        ['截断', '省略']
        """
        return max(_needs(iter(with_pairs(self._tokens)), self._rarity), key=self._rarity)

    def is_whole(self, clause: str) -> bool:
        return self._whole.fullmatch(clause) is not None

    def is_in(self, text: str) -> bool:
        return self._part.search(text) is not None

    @cached_property
    def _whole(self) -> re.Pattern[str]:
        return re.compile(f" (?:{''.join(map(_pattern, self._tokens))})(?:[\0:] )?")

    @cached_property
    def _part(self) -> re.Pattern[str]:
        first = next(at for at, token in enumerate(self._tokens) if token not in ("*", "?"))
        return re.compile(f" (?:{''.join(map(_pattern, self._tokens[first:]))})")


class Index:
    """Finds the few phrases that a text could match, and tries only those.

    Each phrase has a run of bits, one for each of its needs, and each word sets those of the needs that it meets.
    Adding 1 to a run carries past its end only if all its needs are met, so one sum tests every phrase.
    """

    def __init__(self, phrases: Iterable[Phrase]) -> None:
        self._meets: dict[str, int] = defaultdict(int)
        self._by_carry: dict[int, Phrase] = {}
        self._ones = self._carries = place = 0
        for phrase in phrases:
            self._ones |= 1 << place
            for need in phrase.needs:
                for word in need:
                    self._meets[word] |= 1 << place
                place += 1
            self._carries |= 1 << place
            self._by_carry[place] = phrase
            place += 1
        self._words = frozenset(self._meets)

    def whole(self, words: list[str], mark: str = BREAK) -> set[str]:
        """The meanings of the phrases that make up this whole clause. `mark` is ":" after a label."""
        if not (candidates := self.candidates(words)):
            return set()
        clause = f" {' '.join(words)} {mark} "
        return {phrase.meaning for phrase in candidates if phrase.is_whole(clause)}

    def within(self, words: list[str]) -> set[str]:
        """The meanings of the phrases that stand anywhere among these words."""
        if not (candidates := self.candidates(words)):
            return set()
        text = f" {' '.join(words)} {BREAK} "
        return {phrase.meaning for phrase in candidates if phrase.is_in(text)}

    def candidates(self, words: list[str]) -> list[Phrase]:
        met = reduce(or_, map(self._meets.__getitem__, self._words.intersection(words)), 0)
        carried, found = (met + self._ones) & self._carries, []
        while carried:
            place = carried.bit_length() - 1
            found.append(self._by_carry[place])
            carried ^= 1 << place
        return found


def with_pairs(words: list[str]) -> list[str]:
    """
    >>> with_pairs(["第", "3", "次", "尝", "试"])
    ['第', '3', '次', '次尝', '尝', '尝试', '试']
    """
    joined = words[:1]
    for before, word in pairwise(words):
        if len(before + word) == 2 and is_unspaced(before) and is_unspaced(word):
            joined.append(before + word)
        joined.append(word)
    return joined


def _forms(word: str) -> list[str]:
    stem, *endings = word.split("/")
    return [stem, *(stem + ending for ending in endings)]


def _pattern(token: str) -> str:
    if "/" in token:
        return f"(?:{'|'.join(_forms(token))}) "
    return _WILDCARDS.get(token) or _MARKS.get(token) or token + " "


def _needs(tokens: Iterator[str], rarity: Callable[[set[str]], tuple[float, ...]]) -> list[set[str]]:
    """Reads up to the end of a group. One with choices needs the most telling word of any of them."""
    choices: list[list[set[str]]] = [[]]
    for token in tokens:
        if token in (")", "]"):
            break
        if token == "|":
            choices.append([])
        elif token == "[":
            _needs(tokens, rarity)
        elif token == "(":
            choices[-1] += _needs(tokens, rarity)
        elif token not in _WILDCARDS and token not in _MARKS:
            choices[-1].append(set(_forms(token)))
    if len(choices) == 1:
        return choices[0]
    return [set().union(*(max(needs, key=rarity) for needs in choices))] if all(choices) else []


def _rarity(common: frozenset[str], words: set[str]) -> tuple[float, ...]:
    """Words that the tables call common make the worst clues. Long words are rare, and so is one of few."""
    return -len(words & common), sum(map(len, words)) / len(words), -len(words)
