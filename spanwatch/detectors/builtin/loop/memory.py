"""What a run has seen, and in which turn."""

from itertools import islice

from msgspec import Struct
from xxhash import xxh3_64_intdigest

KEYS = 3072  # a call takes about 8, and the oldest quarter are forgotten together


def key_of(*names: str) -> int:
    return xxh3_64_intdigest("\0".join(names).encode(errors="replace"))


class Memory(Struct, array_like=True, gc=False):
    """Each key is a kind, which keeps keys of different meanings apart, and some fingerprints."""

    turns: dict[int, int] = {}  # by key: the latest turn that had it
    numbers: dict[int, int] = {}
    turn: int = 1
    news: int = 1  # the latest turn that had anything new
    new_call: int = 1  # a new call that worked, and was unlike the earlier ones
    new_result: int = 1

    def see(self, kind: bytes, *fingerprints: int) -> int:
        """Remembers the key. Returns the latest turn that had it before, or 0."""
        key = xxh3_64_intdigest(kind, hash(fingerprints))
        before = self.turns.pop(key, 0)
        self.turns[key] = self.turn
        if len(self.turns) > KEYS:
            self.turns = dict(islice(self.turns.items(), KEYS // 4, None))
            self.numbers = {key: number for key, number in self.numbers.items() if key in self.turns}
        return before

    def count(self, kind: bytes, *fingerprints: int, since: int, each: bool = False) -> tuple[int, int]:
        """As `see`, and in how many turns from `since` on the key has come. With `each`, how many times."""
        if not (before := self.see(kind, *fingerprints)):
            return 0, 1
        key = xxh3_64_intdigest(kind, hash(fingerprints))
        self.numbers[key] = self.numbers.get(key, 1) + (each or before < self.turn) if before >= since else 1
        return before, self.numbers[key]

    def swap(self, kind: bytes, fingerprint: int, number: int) -> int | None:
        """Keeps the number under the key, and returns the one that was there."""
        self.see(kind, fingerprint)
        key = xxh3_64_intdigest(kind, hash((fingerprint,)))
        before, self.numbers[key] = self.numbers.get(key), number
        return before
