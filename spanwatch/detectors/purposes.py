"""What a tool is for, going by its name."""

import re
from functools import lru_cache
from typing import Literal

Purpose = Literal["lookup", "action", "unknown"]
Verb = Literal["waits", "searches", "reads", "watches", "acts"]

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\x00-\x7f]+").findall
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
_VERBS: dict[Verb, str] = {
    "waits": "wait await sleep poll delay pause snooze nap idle 等待 休眠 睡眠 延时 暂停",
    "searches": "search websearch retrieve retriever retrieval find grep lookup 搜索 检索 查找 搜尋 檢索 検索 검색 "
    "buscar busca pesquisar rechercher chercher suche suchen поиск",
    "reads": "get list read query fetch show view describe cat ls 查询 获取 读取 查看 列出 查詢 獲取 讀取 照会 조회",
    "watches": "check status progress ping look screenshot snapshot think 检查 状态 进度 狀態 進度 截图 状況 상태",
    "acts": "run exec execute create add update set write edit delete remove send 执行 创建 发起 更新 删除 发送 提交",
}
_MEANINGS = {word: verb for verb, words in _VERBS.items() for word in words.split()}
_KNOWN_WORDS = re.compile("|".join(rf"\b{word}\b" if word.isascii() else word for word in _MEANINGS)).findall
_DOES_MORE = re.compile(r"\b(?:and|replace)\b|并|替换").search


def _spaced(name: str) -> str:
    return " ".join(_WORDS(name)).lower()


@lru_cache(maxsize=4096)
def verb_of(name: str) -> Verb:
    """What a repeat of it means. The first verb decides, and a tool whose name has none is taken to act.

    >>> [verb_of(name) for name in ("webSearch", "知识库检索", "research", "run_query", "find_and_replace")]
    ['searches', 'searches', 'acts', 'acts', 'acts']
    """
    words = _spaced(name).replace("look up", "lookup")
    first, *others = [_MEANINGS[word] for word in _KNOWN_WORDS(words)] or ["acts"]
    if _DOES_MORE(words):
        return "waits" if "waits" in (first, *others) else "acts"
    return "reads" if first == "searches" and "watches" in others else first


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
