"""Maps that forget their oldest items, and that a checkpoint can save. Read them as dicts; write by their methods."""

from collections import OrderedDict
from collections.abc import Callable
from math import inf
from typing import Any, TypeVar

G = TypeVar("G")
K = TypeVar("K")
V = TypeVar("V")


class BoundedMap(OrderedDict[K, V]):
    """The oldest come first, and are dropped when the items weigh more than `limit`, or when they expire."""

    def __init__(
        self,
        limit: float = inf,
        *,
        weigh: Callable[[V], int] = lambda value: 1,
        expires: Callable[[V], float] = lambda value: inf,
        expendable: Callable[[V], bool] = lambda value: False,
        on_drop: Callable[[K, V], object] = lambda key, value: None,
    ) -> None:
        """An item's weight must stay as it is. Expendable ones make room first, while they are half of all or more."""
        super().__init__()
        self.limit = limit
        self.weight = 0
        self._weigh, self._expires, self._is_expendable, self._on_drop = weigh, expires, expendable, on_drop
        self._expendable: OrderedDict[K, None] = OrderedDict()

    def put(self, key: K, value: V) -> int:
        """As the newest. Returns how many items were dropped to make room."""
        if key in self:
            self.take(key)
        self[key] = value
        self.weight += self._weigh(value)
        if self._is_expendable(value):
            self._expendable[key] = None
        return self.shed(self.limit) if self.weight > self.limit else 0

    def take(self, key: K) -> V:
        """Remove an item that lives on elsewhere, so that `on_drop` does not hear of it."""
        value = self.pop(key)
        self.weight -= self._weigh(value)
        self._expendable.pop(key, None)
        return value

    def drop(self, key: K) -> None:
        self._on_drop(key, self.take(key))

    def shed(self, down_to: float) -> int:
        """Returns how many items were dropped."""
        before = len(self)
        while self.weight > down_to:
            self.drop(next(iter(self._expendable if 2 * len(self._expendable) >= len(self) else self)))
        return before - len(self)

    @property
    def due(self) -> float:
        """When the oldest item expires."""
        return self._expires(next(iter(self.values()))) if self else inf

    def expire(self, now: float) -> None:
        while self and self.due <= now:
            self.drop(next(iter(self)))


class SavedMap(BoundedMap[K, V]):
    """It has the four methods that a checkpoint asks for. After changing an item in place, `touch` its key."""

    def __init__(
        self, encode: Callable[[V], bytes], decode: Callable[[bytes], V], limit: float = inf, **bounds: Any
    ) -> None:
        super().__init__(limit, **bounds)
        self.touched: dict[K, None] = {}  # since the last checkpoint
        self._encode, self._decode = encode, decode

    def put(self, key: K, value: V) -> int:
        self.touched[key] = None
        return super().put(key, value)

    def take(self, key: K) -> V:
        self.touched[key] = None
        return super().take(key)

    def touch(self, key: K) -> None:
        self.touched[key] = None

    def changed(self) -> list[K]:
        keys = list(self.touched)
        self.touched.clear()
        return keys

    def dump(self, key: K) -> bytes | None:
        return self._encode(self[key]) if key in self else None

    def restore(self, key: K, value: bytes) -> None:
        super().put(key, self._decode(value))


class Index(dict[G, dict[K, V]]):
    """Items by group, and in each group by key. A group goes with its last item."""

    def add(self, group: G, key: K, value: V) -> None:
        self.setdefault(group, {})[key] = value

    def remove(self, group: G, key: K) -> None:
        if (items := self.get(group)) is not None:
            items.pop(key, None)
            if not items:
                del self[group]

    def of(self, group: G) -> list[V]:
        return list(self[group].values()) if group in self else []
