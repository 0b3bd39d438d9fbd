"""Tells the formats of a span file apart by their first bytes, and reads each a piece at a time."""

import gzip
import io
import json
import mmap
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, count, dropwhile, islice
from typing import IO, Any

import cramjam

from spanwatch.intake.files.downloads import decode_documents
from spanwatch.intake.otlp import otlp_json
from spanwatch.intake.otlp.decoding import Decoded, Intake, Undecodable, put_in_order

READABLE = (
    "OTLP JSON (a request, an array of them, or one a line), OTLP protobuf, the Collector's file exporter,"
    " and JSON downloads from Tempo and Jaeger, each plain or gzipped"
)
MAX_PIECE = 256 << 20  # bytes of one line, document or request, after decompression
_BATCH = 1 << 17
_HEAD = 512
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_RESOURCE_SPANS = b"\x0a"  # the tag that starts each top-level field of a protobuf request
_BINARY = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]").search  # every request has one, and no JSON does
_BAD_COMPRESSION = "the compressed data is cut short, damaged or too large"
_BOM = b"\xef\xbb\xbf"
_SPACE = re.compile(r"[\s,\ufeff]*").match
_TOO_LONG = f"more than {MAX_PIECE >> 20} MB in one piece; save it as one request a line, as `jq -c '.[]'` does"


class UnknownFormat(Exception):
    pass


class _Damaged(Exception):
    """The rest of the stream cannot be read."""


class _Stream(io.RawIOBase):
    """Chunks as a stream, so that bytes which were looked at can be put back, on a pipe too."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._rest or next(self._chunks, b"")
        data, self._rest = chunk[: len(buffer)], chunk[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)


def _chunks(stream: Any) -> Iterator[bytes]:
    return iter(lambda: stream.read1(_BATCH), b"")


def read_stream(stream: IO[bytes], intake: Intake) -> Iterator[Decoded]:
    """Each `reason` starts with the place, as in ", line 3: ...". Raises UnknownFormat if no piece was readable."""
    problems: list[Decoded] | None = []  # held back until the format has proved to be one of ours
    for place, piece in _pieces(stream, intake):
        decoded = Decoded([], 1, piece) if isinstance(piece, str) else piece
        if decoded.rejected:
            decoded.reason = f"{place and ', '}{place}: {decoded.reason}"
        if problems is None:
            yield decoded
        elif not isinstance(piece, str):
            yield from (*problems, decoded)
            problems = None
        elif len(problems) < 100:
            problems.append(decoded)
        else:
            break
    if problems:
        raise UnknownFormat(f"no spans could be read ({problems[0].reason.lstrip(',: ')}). spanwatch reads {READABLE}")


# Where in the file, and what was decoded there or why nothing was.
_Pieces = Iterator[tuple[str, Decoded | str]]


def _pieces(source: Any, intake: Intake, packed: int = 0) -> _Pieces:
    head = source.read(_HEAD)
    stream = io.BufferedReader(_Stream(chain([head], _chunks(source))), _BATCH)
    encoding = json.detect_encoding(head)
    try:
        if head.startswith(_GZIP) and packed < 2:
            yield from _gunzipped(stream, intake, packed + 1)
        elif head.startswith(_ZSTD) and packed < 2:
            yield from _pieces(io.BytesIO(_unzstd(_joined(_chunks(stream)))), intake, packed + 1)
        elif head[:1] < b"\x09" and head[4:].startswith((_RESOURCE_SPANS, b'{"', _ZSTD)):
            yield from _framed(stream, intake)
        elif _BINARY(head.decode(encoding, "replace")):
            yield from _protobuf(stream, intake)
        elif encoding in ("utf-8", "utf-8-sig"):
            yield from _json(iter(lambda: stream.readline(MAX_PIECE), b""), intake)
        else:
            text = io.TextIOWrapper(stream, encoding, "replace")
            yield from _json((line.encode() for line in iter(lambda: text.readline(MAX_PIECE), "")), intake)
    except _Damaged as error:
        yield "", str(error)


def _gunzipped(stream: IO[bytes], intake: Intake, packed: int) -> _Pieces:
    """All that comes before any damage is read, as when a file is still being written."""
    damage = []

    def chunks() -> Iterator[bytes]:
        try:
            yield from _chunks(gzip.GzipFile(fileobj=stream))
        except (EOFError, zlib.error, gzip.BadGzipFile):
            damage.append(("", _BAD_COMPRESSION))

    yield from _pieces(io.BufferedReader(_Stream(chunks())), intake, packed)
    yield from damage


def _joined(parts: Iterable[bytes]) -> bytes:
    whole = io.BytesIO()
    for part in parts:
        if whole.tell() + whole.write(part) >= MAX_PIECE:
            raise _Damaged(_TOO_LONG)
    return whole.getvalue()


def _unzstd(data: bytes) -> bytes:
    with mmap.mmap(-1, MAX_PIECE) as room:  # takes memory only as it fills
        try:
            return room[: cramjam.zstd.decompress_into(data, room)]
        except cramjam.DecompressionError:
            raise _Damaged(_BAD_COMPRESSION) from None


def _exactly(stream: IO[bytes], size: int) -> bytes:
    if size > MAX_PIECE:
        raise _Damaged("a record's length is damaged")
    data = stream.read(size)
    if len(data) < size:
        raise _Damaged("the file ends in the middle of a record")
    return data


def _request(data: bytes, intake: Intake) -> Decoded | str:
    try:
        return intake.protobuf(data, None)
    except Undecodable as error:
        return str(error)


def _framed(stream: IO[bytes], intake: Intake) -> _Pieces:
    """The Collector's file exporter, when it writes protobuf or compresses: each record follows its length."""
    for number in count(1):
        if not (length := stream.read(4)):
            return
        data = _exactly(stream, int.from_bytes(length))
        data = _unzstd(data) if data.startswith(_ZSTD) else data
        yield f"record {number}", _document(data, intake) if data.startswith(b"{") else _request(data, intake)


def _protobuf(stream: IO[bytes], intake: Intake) -> _Pieces:
    """One request, or many one after another, which is the same thing. Each of its blocks is a request too."""
    start = 0
    while header := stream.read(2):
        if header[:1] != _RESOURCE_SPANS or len(header) < 2:
            raise _Damaged("binary data that is not OTLP protobuf")
        while header[-1] > 0x7F and len(header) < 6:
            header += _exactly(stream, 1)
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(header[1:]))
        yield f"byte {start}", _request(header + _exactly(stream, size), intake)
        start += len(header) + size


def _json(lines: Iterator[bytes], intake: Intake) -> _Pieces:
    numbered = ((number, line.removeprefix(_BOM)) for number, line in enumerate(lines, 1))
    first = list(islice(dropwhile(lambda pair: not pair[1].strip(), numbered), 8))
    starts = [line.strip() for _, line in first]
    one_a_line = any(line.startswith(b"{") and line.endswith(b"}") for line in starts)
    if starts and (starts[0].startswith(b"[") or starts[0] == b"{" or not one_a_line):
        yield from _documents(_joined(line for _, line in chain(first, numbered)), first[0][0], intake)
        return
    for number, line in chain(first, numbered):
        if len(line) >= MAX_PIECE - len(_BOM):
            raise _Damaged(_TOO_LONG)
        if line and not line.isspace():
            yield from _documents(line, number, intake)


def _documents(data: bytes, line: int, intake: Intake) -> _Pieces:
    """One document, or several after one another, as jq and cat give them. `line` is where they start."""
    whole = _document(data, intake)
    if not isinstance(whole, str):
        yield f"line {line}", whole
        return
    text, decoder = data.decode(errors="replace"), json.JSONDecoder()
    start = end = 0
    while (following := _SPACE(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            end = decoder.raw_decode(text, start)[1]
        except json.JSONDecodeError as error:
            line += text.count("\n", start, min(error.pos, len(text.rstrip())))
            yield f"line {line}", f"not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}"
            return
        except (ValueError, RecursionError):
            yield f"line {line}", whole
            return
        yield f"line {line}", _document(text[start:end].encode(), intake)


def _document(data: bytes, intake: Intake) -> Decoded | str:
    try:
        found = otlp_json.decode(data, decode_documents)
        documents = found if isinstance(found, list) else [found]
        parts = [document.blocks() for document in documents]
        if None in parts and data.strip() != b"{}":
            return "JSON that holds no spans in a known layout"
        decoded = intake.read_blocks(otlp_json, [block for part in parts for block in part or ()], None)
    except (ValueError, RecursionError) as error:
        return f"not OTLP JSON: {otlp_json.explain(error)}"
    if any(document.resource_spans is None for document in documents):
        put_in_order(decoded)
    return decoded
