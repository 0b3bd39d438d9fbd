"""One tool call, as far as loops care."""

import re
from functools import lru_cache

from msgspec import Struct

from spanwatch.spans.step import Content, Exchange, Step

SLOW_SECONDS = 10.0

# A tool's name can make a repeat a wait, or a short list proof. No other rule looks at names.
_WAITS = ("wait", "await", "sleep", "poll", "等待")
_SEARCHES = (
    *("search", "retrieve", "retriever", "retrieval", "搜索", "检索", "搜尋", "檢索", "検索", "검색"),
    *("buscar", "busca", "pesquisar", "rechercher", "chercher", "suche", "suchen", "поиск", "Поиск"),
)
_LOOKS_UP = ("lookup", "look up", "find", "grep", "查找", "查询", "查詢", "照会", "조회")
_PROGRESS = ("status", "progress", "状态", "狀態", "进度", "進度", "結果", "结果", "状況", "상태")  # these are watched


class Invocation(Struct, array_like=True, omit_defaults=True, gc=False):
    """A tool call, or all that a sub-agent did."""

    tool: str
    arguments: Content | None
    result: Content | None
    failed: bool = False
    seconds: float = 0.0
    actor: str = ""  # agents that share a parent span still have a memory each
    retrieval: bool = False

    @classmethod
    def of_step(cls, step: Step) -> "Invocation":
        seconds = step.end - step.start
        return cls(step.name, step.arguments, step.result, step.failed, seconds, step.actor, step.kind == "retrieval")

    @classmethod
    def of_exchange(cls, exchange: Exchange, actor: str) -> "Invocation":
        return cls(exchange.tool, exchange.arguments, exchange.result, exchange.failed, actor=actor)

    def waits(self) -> bool:
        """It lets time pass, or says that a job is still going."""
        if (self.arguments and self.arguments.pending) or _is_named(self.tool, _WAITS):
            return True
        if self.failed or self.result is None:
            return False
        return self.result.pending or (self.result.empty and self.seconds >= SLOW_SECONDS)

    def searches(self) -> bool:
        return self.retrieval or _is_named(self.tool, _SEARCHES)

    def looks_up(self) -> bool:
        return self.searches() or (_is_named(self.tool, _LOOKS_UP) and not _is_named(self.tool, _PROGRESS))


@lru_cache(maxsize=4096)
def _is_named(tool: str, purposes: tuple[str, ...]) -> bool:
    """
    >>> _is_named("webSearch", _SEARCHES), _is_named("知识库检索", _SEARCHES), _is_named("research", _SEARCHES)
    (True, True, False)
    """
    words = " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", tool)).lower()
    return any(f" {purpose} " in f" {words} " if purpose.isascii() else purpose in tool for purpose in purposes)
