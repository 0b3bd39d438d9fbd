"""Masks a recording before it leaves the process that holds it."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from itertools import accumulate, pairwise
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from spanwatch.recording.parts import LONGEST_TEXT, Note, RecordingPart
from spanwatch.recording.personal import Found, digits_of, find_personal
from spanwatch.recording.secrets import find_reply, find_secrets

log = logging.getLogger("spanwatch")

PLACEHOLDER = re.compile(r"\[(?:secret|email|phone|card|id|masked) [0-9a-f]{6}\]")
WITHHELD = "[withheld, because the masking function failed]"

_MOST_KNOWN = 200
_ASKS_FOR_REPEATS = re.compile(r"(?=.{6,200}\Z)(?:\S{12,}\Z|.*[\d!@#$%^&*+])").match  # "expired" is too common
_UNICODE_ESCAPES = re.compile(r"(?<!\\)(?:\\++u[0-9a-fA-F]{4})++")
_SPACE_ESCAPE = re.compile(r"(?<!\\)\\++[nrt]")
_URL_WORD = re.compile(r'(?<![^\s"\\])[^\s"\\]*?%[0-9A-Fa-f]{2}[^\s"\\]*+')  # a word with a per cent escape in it
_WIDE_ESCAPE = re.compile(r"%[c-f][0-9a-f](?:%[89ab][0-9a-f]){1,3}", re.IGNORECASE)  # of a character beyond ASCII
_URL_CHARACTERS = re.compile(rf"%[0-7][0-9a-f]|{_WIDE_ESCAPE.pattern}|.", re.IGNORECASE).findall
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_OTHER_DIGITS = {zero + digit: ord("0") + digit for zero in (0x660, 0x6F0, 0x966, 0xE50) for digit in range(10)}
_SPACES = dict.fromkeys((0xA0, *range(0x2000, 0x200E), 0x202F, 0x2060, 0x3000), ord(" "))
_DASHES = dict.fromkeys((*range(0x2010, 0x2016), 0x2212), ord("-"))
_QUOTES = dict.fromkeys((0x201C, 0x201D, 0x300C, 0x300D), ord('"'))
_TO_ASCII = _FULL_WIDTH | _OTHER_DIGITS | _SPACES | _DASHES | _QUOTES
_OUTSIDE_STRINGS = re.compile(rf'"(?:[^"\\]|\\.)*+"?|((?<![\w.+-])[\w.+-]*+(?:{PLACEHOLDER.pattern}[\w.+-]*+)++)')
_PHONE_DIGITS = 9  # the last ones are the same with and without a country's code


class Masking:
    """What to mask besides the built-in kinds. `function` gets each text after the rest, and returns it masked."""

    def __init__(
        self, patterns: Iterable[str | re.Pattern[str]] = (), function: Callable[[str], str] | None = None
    ) -> None:
        if not (function is None or callable(function)):
            raise TypeError("the masking function must take a text and return it masked")
        self.patterns = [_compiled(one) for one in ([patterns] if isinstance(patterns, str | re.Pattern) else patterns)]
        self._function = function
        self._has_failed = False

    def apply_function(self, text: str) -> str:
        try:
            return _encodable(self._function(text)) if self._function else text
        except (Exception, SystemExit) as error:
            level, self._has_failed = logging.DEBUG if self._has_failed else logging.WARNING, True
            # Only the class is logged, since the error's words may quote the text.
            log.log(level, "the masking function failed with %s, so a message is withheld", type(error).__name__)
            return WITHHELD


def _compiled(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None


class RunMask:
    """Masks the parts of one run. A secret that a field's name gave away is masked wherever else it stands."""

    def __init__(self, masking: Masking, salt: str) -> None:
        self._masking = masking
        self._key = blake2b(salt.encode()).digest()
        self._known: dict[str, str] = {}  # the kind of each value
        self._latest = Note("gap")  # of the part before, which may ask for a secret

    def apply(self, part: RecordingPart) -> RecordingPart:
        notes = [note for excerpt in part.excerpts for note in excerpt.notes]
        readable = {text: _readable(text) for text in dict.fromkeys(note.text for note in notes) if text is not None}
        found = {text: list(self._find(text)) for text in readable.values()}
        for asked, reply in pairwise([self._latest, *notes]):
            if (asked.role, reply.role) == ("model", "user") and asked.text and reply.text:
                text = readable[reply.text]
                if secret := find_reply(_plain(asked.text), _plain(text)):
                    found[text].append(self._remembered(text, *secret, "secret"))
        self._latest = notes[-1] if notes else self._latest
        masked = {text: self._mask(text, places) for text, places in found.items()}

        def masked_note(note: Note) -> Note:
            if note.text is None:
                return note
            text = masked[readable[note.text]]
            # Where a text was cut as it was noted, its end may be the start of a secret that no pattern knows.
            length = min(LONGEST_TEXT, len(text) // 2 if note.cut and text != WITHHELD else len(text))
            return replace(note, text=text[:length], cut=note.cut or length < len(text))

        return replace(part, excerpts=[replace(one, notes=list(map(masked_note, one.notes))) for one in part.excerpts])

    def _find(self, text: str) -> Iterator[Found]:
        yield from self._find_as_written(text)
        for word in _URL_WORD.finditer(text) if "%" in text else ():
            characters = _URL_CHARACTERS(word[0])
            places = list(accumulate(map(len, characters), initial=word.start()))
            decoded = "".join(unquote(character)[0] for character in characters)
            yield from ((places[start], places[end], kind) for start, end, kind in self._find_as_written(decoded))

    def _find_as_written(self, text: str) -> Iterator[Found]:
        plain = _plain(text)
        for start, end, kind in (*find_personal(plain), *((*secret, "secret") for secret in find_secrets(plain))):
            yield self._remembered(text, start, end, kind)
        for pattern in self._masking.patterns:
            for spelling in {text, plain}:
                yield from ((*match.span(), "masked") for match in pattern.finditer(spelling) if match[0])

    def _remembered(self, text: str, start: int, end: int, kind: str) -> Found:
        value = text[start:end]
        if kind in ("secret", "phone") and len(self._known) < _MOST_KNOWN and _ASKS_FOR_REPEATS(value):
            self._known.setdefault(value, kind)
        return start, end, kind

    def _mask(self, text: str, found: list[Found]) -> str:
        for value, kind in self._known.items():
            if value in text:
                found += ((*match.span(), kind) for match in re.finditer(re.escape(value), text))
        pieces: list[str] = []
        at = 0
        for start, end, kind in _merged(found):
            pieces += text[at:start], self._placeholder(kind, text[start:end])
            at = end
        masked = "".join([*pieces, text[at:]])
        if pieces and _as_json(text):  # a number or an object has become a placeholder, which needs quotes
            masked = _OUTSIDE_STRINGS.sub(lambda match: f'"{match[1]}"' if match[1] else match[0], masked)
        return self._masking.apply_function(masked)

    def _placeholder(self, kind: str, value: str) -> str:
        value = _plain(unquote(value))
        if kind in ("card", "id", "phone"):
            value = digits_of(value)[-_PHONE_DIGITS if kind == "phone" else 0 :]
        elif kind == "email":
            value = value.lower()
        return f"[{kind} {blake2b(value.encode(), key=self._key, digest_size=3).hexdigest()}]"


def _merged(found: list[Found]) -> list[Found]:
    """Those that overlap become one, of the kind that starts first."""
    merged: list[Found] = []
    for start, end, kind in sorted(found, key=lambda one: (one[0], -one[1])):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1]), merged[-1][2]
        else:
            merged.append((start, end, kind))
    return merged


def _readable(text: str) -> str:
    """With characters in place of their escapes, and JSON on one line, so that two accounts of it are equal."""
    text = _encodable(_UNICODE_ESCAPES.sub(_unescaped, text) if "\\u" in text else text)
    return _as_json(text) or text


def _unescaped(escapes: re.Match[str]) -> str:
    units = bytes.fromhex(escapes[0].replace("\\", "").replace("u", ""))
    characters = units.decode("utf-16-be", "replace")
    # The others would change the meaning of the JSON around them.
    return "".join(one if one >= " " and one not in '"\\' else "\ufffd" for one in characters)


def _as_json(text: str) -> str | None:
    with suppress(ValueError, RecursionError):
        if text.lstrip()[:1] in ("{", "["):
            return msgspec.json.format(text, indent=0)
    return None


def _encodable(text: str) -> str:
    return str.encode(text, errors="replace").decode()


def _plain(text: str) -> str:
    """The text as the patterns see it. Each character keeps its place."""
    text = text if text.isascii() else text.translate(_TO_ASCII)
    text = _WIDE_ESCAPE.sub(lambda escape: "%" * len(escape[0]), text)  # or its last digits would join the next word
    return _SPACE_ESCAPE.sub(lambda escape: "\n" * len(escape[0]), text) if "\\" in text else text
