"""The alerts stage's state, as versioned items that a host keeps for it."""

from typing import Any, Generic, TypeVar

import msgspec
import xxhash

from spanwatch.common.errors import UserError
from spanwatch.common.formats import VERSION, NewerFormat, refuse_newer

T = TypeVar("T")


def digest(*parts: object) -> str:
    """An id that is the same in every process."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())[:24]


class Table(dict[str, T], Generic[T]):
    """Items of one type. `put`, `touch` and `drop` mark what the next save must hold."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self.dirty: dict[str, None] = {}

    def put(self, key: str, item: T) -> T:
        self[key] = item
        self.touch(key)
        return item

    def touch(self, key: str) -> None:
        self.dirty[key] = None

    def drop(self, key: str) -> None:
        del self[key]
        self.touch(key)


class Store:
    def __init__(self) -> None:
        self._tables: dict[str, Table[Any]] = {}

    def table(self, name: str, kind: type[T]) -> Table[T]:
        return self._tables.setdefault(name, Table(kind))

    def tables(self) -> list[Table[Any]]:
        return list(self._tables.values())

    def restore(self, key: str, value: bytes) -> None:
        name, _, rest = key.partition("/")
        try:
            version, item = msgspec.json.decode(value, type=tuple[int, msgspec.Raw])
            refuse_newer("a saved alert", version)
            if name not in self._tables:
                raise NewerFormat(f"the saved alert item {key!r} comes from a newer spanwatch")
            self._tables[name][rest] = msgspec.json.decode(item, type=self._tables[name].kind)
        except msgspec.DecodeError as error:
            raise UserError(f"the saved alert item {key!r} is damaged: {error}") from None

    def changes(self) -> dict[str, bytes | None]:
        changed: dict[str, bytes | None] = {}
        for name, table in self._tables.items():
            for key in table.dirty:
                changed[f"{name}/{key}"] = msgspec.json.encode((VERSION, table[key])) if key in table else None
            table.dirty.clear()
        return changed
