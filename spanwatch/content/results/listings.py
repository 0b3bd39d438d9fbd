"""Finds the list in a result, and spells its items so that neither their order nor their scores matter."""

import re
from functools import cache
from typing import Any

from spanwatch.content.languages.tables import Tables, tables_for
from spanwatch.content.results.canonical import respell
from spanwatch.content.results.envelopes import DEPTH
from spanwatch.content.results.fields import plain, role_of
from spanwatch.content.results.flags import EMPTY
from spanwatch.content.results.phrases import read_text
from spanwatch.content.values import Memo

_HEAD = 400
_FEW_LINES_BYTES = 4096
_FEW_FIELDS, _MOST_FIELDS = 4, 48
_METADATA = frozenset(["metadata", "meta", "_additional", "text"])  # where an item may keep its score
_CONTAINERS = frozenset([list, dict])
_ITEM = (
    r"(?:\[\d{1,3}\]|\[0\.\d++\]|\d{1,3}(?:[.)] |、)|[-*] |•"
    r"|(?:\[|【)?(?:Result|Document|Source|Chunk|文档|结果|片段|来源) ?\d{1,3}\b)"
).encode()
_HAS_WORD = re.compile(rb"[^\n]{0,40}?(?:[A-Za-z]{4}|[\xe3-\xed])").match
_OPENS_LIST = re.compile(rb"(?:[^\n]{0,160}+\n++){0,2}?" + _ITEM).match
_split_items = re.compile(rb"\n" + _ITEM).split
_LABEL = rb"([^\n\[{]{1,120}?)(?::|\xef\xbc\x9a)\s*+"
_PYTHON_LIST = re.compile(b"(?:%s)?" % _LABEL + rb"""\[(?=[({'"]|[\w.]++\()""").match
_split_python = re.compile(rb"""[)}], ?(?=[({]|[A-Z]\w++\()|(?<=['"]), ?(?=['"][^'"]*+['"](?:,|$))""").split
_SCORE = rb"""["'*]{0,2}(?:[:= ]|\xef\xbc\x9a){1,3}-?\d++(?:\.\d++%?|%|(?<=rank.\d))"""
_PAIRED_SCORE = re.compile(rb", (?:np\.float\d\d\()?-?\d\.\d++\)?$")
_has_decimal = re.compile(rb"\.(?<=\d\.)\d").search
ITEMS = b"\0"  # stands between the items of a JSON list


def take_items(value: Any, depth: int = DEPTH) -> list[Any] | None:
    """Empties the list that is the value or its payload, and returns the items. None if there is no such list."""
    if type(value) is list:
        if len(value) == 1 and depth > 0 and (type(value[0]) is list or _is_block(value[0])):
            return take_items(value[0], depth - 1)
        items = value.copy()
        value.clear()
        return items or None
    if type(value) is not dict or depth <= 0 or len(value) > _MOST_FIELDS:
        return None
    if _CONTAINERS.isdisjoint(map(type, value.values())):
        return _take_text_items(value) if "text" in value or "result" in value else None
    scores = _score_fields[tuple(value)]
    payloads = [key for key in value if role_of(key) == "payload"]
    others = [key for key in value if not role_of(key) and key not in scores]
    if _found_nothing(value, payloads):  # any other list then only tells where it looked, or what to try
        return None
    if len(others) > _FEW_FIELDS:  # a record, such as an order with its items
        payloads, others = [key for key in payloads if key != "items"], []
    elif len(others) > 1:  # a record's list of tags is not its payload, but a list of records is
        others = [key for key in others if type(value[key]) is list and value[key] and type(value[key][0]) is dict]
    items = [item for key in payloads + others for item in take_items(value[key], depth - 1) or ()]
    if items:
        value.update({key: None for key in scores if key != "position"})
    return items or None


def _found_nothing(fields: dict[str, Any], payloads: list[str]) -> bool:
    if payloads:
        return [] in fields.values() and not any(fields[key] for key in payloads)
    return any(value == 0 and role_of(key) == "count" for key, value in fields.items())


def _take_text_items(fields: dict[str, Any]) -> list[str] | None:
    """A list may be written out as text inside an envelope, as MCP servers do."""
    key = "text" if "text" in fields else "result"
    text = fields[key].encode(errors="replace") if type(fields[key]) is str else b""
    if 10 not in text or not _OPENS_LIST(text[:_HEAD]):
        return None
    items, is_list = text_items(text)
    if not is_list:
        return None
    fields[key] = None
    return [item.decode(errors="replace") for item in items]


def spell_items(items: list[Any]) -> bytes | None:
    """The items without their scores. None for plain numbers, whose order is what they have to say."""
    first = items[0]
    while type(first) is list and first and type(first[0]) is list:
        first = first[0]
    if type(first) in (int, float) or (type(first) is list and all(type(cell) in (int, float) for cell in first)):
        return None
    spelled = [respell(_unscored(item), b"") for item in items]
    return ITEMS.join(spelled) if all(spelled) else None


def text_items(text: bytes) -> tuple[list[bytes], bool]:
    """The parts of a text without their numbers and scores, and whether the text is a list."""
    head = text[:_HEAD]
    if text.endswith(b"]") and (opening := _PYTHON_LIST(head)):
        listed = _split_python(text[opening.end() : -1])
        items = [opening[1] or b"", *(_PAIRED_SCORE.sub(b"", item.rstrip(b")}")) for item in listed)]
        is_list = True
    elif 10 not in text:
        return [text], False
    elif _OPENS_LIST(head):
        items = [item.strip() for item in _split_items(b"\n" + text)]
        is_list = not (items[0] and read_text(items[0]) & EMPTY)  # advice may be listed after "nothing found"
    elif b"\n  " in head or b"\n\t" in head:  # source code, or the like
        return [text], False
    else:
        items, is_list = text.split(b"\n\n"), False
        if len(items) == 1 and len(text) <= _FEW_LINES_BYTES and _HAS_WORD(head):  # the rows of a grid have no words
            items = text.split(b"\n")
    if (_has_decimal(head) or b"%" in head) and (scores := _scores(tables_for(head))).search(head):
        return scores.sub(b"", b"\n".join(items)).split(b"\n"), is_list
    return items, is_list


def _unscored(item: Any) -> Any:
    if type(item) is list:
        is_pair = len(item) == 2 and type(item[1]) is float and type(item[0]) in (dict, str)
        return item[0] if is_pair else item
    if type(item) is dict:
        _blank_scores(item)
        for key in _METADATA.intersection(item):
            if type(item[key]) is dict:
                _blank_scores(item[key])
    return item


def _blank_scores(fields: dict[str, Any]) -> None:
    """A score that is a whole number is more likely a player's than a document's."""
    for key in _score_fields[tuple(fields)]:
        is_rank = "rank" in key or key == "position"
        if _is_decimal(fields[key]) or (type(fields[key]) is int and (is_rank or fields[key] in (0, 1))):
            fields[key] = None


def _is_decimal(value: object) -> bool:
    return type(value) is float or (type(value) is str and value.replace(".", "", 1).isdecimal())


def _is_score(key: str) -> bool:
    return key == "position" or plain(key).removesuffix("s").endswith(tables_for(key).keys("score_keys"))


_score_fields: Memo[tuple[str, ...], list[str]] = Memo(lambda keys: list(filter(_is_score, keys)), 500_000)


def _is_block(item: Any) -> bool:
    """One block of an MCP result, which is a wrapper and no item."""
    return type(item) is dict and item.get("type") in ("text", "json", "image", "resource") and len(item) <= 4


@cache
def _scores(tables: Tables) -> re.Pattern[bytes]:
    words = b"|".join(re.escape(word.encode()) for word in tables.keys("score_keys"))
    return re.compile(rb"(?:%s)%s" % (words, _SCORE), re.IGNORECASE)
