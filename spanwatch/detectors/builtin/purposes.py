"""What a tool is for, going by its name."""

import re
from functools import lru_cache
from typing import Literal

Purpose = Literal["lookup", "action", "unknown"]

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])").findall
_LOOKUP = re.compile(
    r"\b(?:search|find|get|fetch|read|list|query|lookup|retrieve|extract|browse|scrape|grep|view|select|sql)\b"
    r"|查|搜|检索|获取|读取"
).search
_ACTION = re.compile(
    r"\b(?:send|post|put|write|save|store|set|add|append|insert|create|update|edit|patch|delete|remove|cancel|close|move"
    r"|copy|rename|upload|publish|notify|log|mark|submit|transfer|click|type|press|scroll|wait|sleep|think)\b"
    r"|发送|保存|创建|更新|删除|取消|提交"
).search
_COMMAND = re.compile(r"\b(?:bash|shell|terminal|command|exec|execute|run|python|code)\b").search
_HANDS_OVER = re.compile(
    r"\b(?:final|finali[sz]e|finish|finished|done|complete|completion|submit|terminate|exit|end|stop|hang ?up|deliver"
    r"|answer|respond|response|reply|say|speak|output|hand ?off|hand ?over|escalate|escalation|delegate|human|operator"
    r"|(?:transfer|route|forward|pass|hand|connect|assign)(?: \w+)? to|transfer (?:call|chat|conversation)"
    r"|(?:send|return|report|present) (?:\w+ )?(?:message|results?)|(?:message|notify|to) (?:user|customer)"
    r"|ask|clarify|clarification|approval|confirmation|user input)\b|人工|转接|转交|完成|结束|提交|回复|询问"
).search


def _spaced(name: str) -> str:
    return " ".join(_WORDS(name)).lower() if name.isascii() else name


@lru_cache(maxsize=4096)
def purpose_by_name(name: str) -> Purpose:
    """The first verb decides, so `add_to_list` is an action and `get_post` a lookup."""
    words = _spaced(name)
    lookup, action = _LOOKUP(words), _ACTION(words)
    if lookup and not (action and action.start() < lookup.start()):
        return "lookup"
    # A command that succeeds often prints nothing.
    return "action" if action or _COMMAND(words) else "unknown"


@lru_cache(maxsize=4096)
def hands_over(name: str) -> bool:
    """It delivers the result, passes the customer on, or asks a person.

    >>> [hands_over(name) for name in ("transfer_to_human_agents", "AskUserQuestion", "get_response_time")]
    [True, True, False]
    """
    words = _spaced(name)
    return bool(_HANDS_OVER(words)) and (purpose_by_name(name) != "lookup" or words.endswith(("input", "approval")))
