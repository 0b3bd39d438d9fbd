"""The version of what is stored, and its envelope: one byte of version, then MessagePack."""

from typing import Generic, TypeVar

import msgspec

from spanwatch.common.errors import UserError

T = TypeVar("T")

VERSION = 1
_encode = msgspec.msgpack.Encoder().encode


class NewerFormat(UserError):
    """Stop rather than skip it: a newer spanwatch can still read it."""


def refuse_newer(what: object, version: int, newest: int = VERSION) -> None:
    if version > newest:
        raise NewerFormat(f"{what} has format {version}, from a newer spanwatch; this one reads up to {newest}")


class Format(Generic[T]):
    def __init__(self, what: str, shape: object, version: int = VERSION) -> None:
        """It writes `version`, and reads that and all earlier ones."""
        self._what, self._version = what, version
        self._decode = msgspec.msgpack.Decoder(shape).decode

    def pack(self, value: T) -> bytes:
        return bytes([self._version]) + _encode(value)

    def unpack(self, data: bytes) -> T:
        """Raises ValueError if it is damaged."""
        if not (data and 0 < data[0] <= self._version):
            if data and data[0] < ord("\t"):  # text and protobuf that strayed into one of our topics begin higher
                refuse_newer(self._what, data[0], self._version)
            raise ValueError(f"not {self._what}")
        try:
            value: T = self._decode(memoryview(data)[1:])
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"not {self._what}: {error}") from None
        return value
