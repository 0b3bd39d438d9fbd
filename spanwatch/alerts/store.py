"""The alerts stage's state, as versioned items that a host keeps for it."""

from typing import Any, TypeVar

import msgspec
import xxhash

from spanwatch.common.errors import UserError
from spanwatch.common.formats import VERSION, NewerFormat, refuse_newer
from spanwatch.common.maps import SavedMap

T = TypeVar("T")


def digest(*parts: object) -> str:
    """An id that is the same in every process."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())[:24]


class Store:
    def __init__(self) -> None:
        self.tables: dict[str, SavedMap[str, Any]] = {}

    def table(self, name: str, kind: type[T], **bounds: Any) -> SavedMap[str, T]:
        def decode(value: bytes) -> T:
            version, item = msgspec.json.decode(value, type=tuple[int, msgspec.Raw])
            refuse_newer("a saved alert", version)
            return msgspec.json.decode(item, type=kind)

        self.tables[name] = SavedMap(lambda item: msgspec.json.encode((VERSION, item)), decode, **bounds)
        return self.tables[name]

    def restore(self, key: str, value: bytes) -> None:
        name, _, rest = key.partition("/")
        if name not in self.tables:
            raise NewerFormat(f"the saved alert item {key!r} comes from a newer spanwatch")
        try:
            self.tables[name].restore(rest, value)
        except msgspec.DecodeError as error:
            raise UserError(f"the saved alert item {key!r} is damaged: {error}") from None

    def changes(self) -> dict[str, bytes | None]:
        return {f"{name}/{key}": table.dump(key) for name, table in self.tables.items() for key in table.changed()}
