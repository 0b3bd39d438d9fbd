"""Counts what each agent's spans hold, in one pass and in bounded space."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from spanwatch.prices import Prices
from spanwatch.protocol.stamps import BLOCK_SCOPE
from spanwatch.protocol.step import Dialogue, Step

SAMPLE_SPANS = 200_000  # the trees of the first traces stand for all
SAMPLE_DELAYS = 10_000
MAX_NAMES = 1000

Shown = Literal["arguments", "results", "messages", "finish"]


@dataclass
class Tree:
    """The shape of one trace."""

    agent: str = ""  # of its first model or tool call
    spans: set[str] = field(default_factory=set)
    parents: set[str] = field(default_factory=set)
    calls: int = 0
    rooted: bool = False
    wrapped: bool = False  # it has an agent's or a workflow's span
    blocks_end: float = 0.0  # when its last `watch.run()` block ended
    last_call: float = 0.0  # when the last call that is stamped with a run started
    tools: set[str] = field(default_factory=set)  # those that succeeded
    answered: bool = False  # a model call did not fail
    shown: set[Shown] = field(default_factory=set)  # by any of its spans

    def note_content(self, step: Step) -> None:
        if not (step.failed or step.paused or step.final):
            self.answered = self.answered or step.kind == "model"
            if step.kind == "tool":
                self.tools.add(step.name)
        if step.kind == "tool" and step.arguments is not None:
            self.shown.add("arguments")
        if step.kind == "tool" and (step.result is not None or step.empty):
            self.shown.add("results")
        if step.dialogue and (step.dialogue.reply is not None or step.dialogue.exchanges):
            self.shown.add("messages")
        if step.finish or step.max_tokens:
            self.shown.add("finish")


@dataclass
class Survey:
    """What one agent's spans hold."""

    kinds: Counter[str] = field(default_factory=Counter)
    dialects: Counter[str] = field(default_factory=Counter)
    tool_dialects: Counter[str] = field(default_factory=Counter)
    tools: set[str] = field(default_factory=set)
    with_arguments: set[str] = field(default_factory=set)
    with_results: set[str] = field(default_factory=set)
    succeeded: set[str] = field(default_factory=set)
    told_tools: set[str] = field(default_factory=set)  # those whose calls the prompts tell of
    told_in_full: set[str] = field(default_factory=set)  # with arguments and results
    unpriced: set[str] = field(default_factory=set)
    unread: set[tuple[str, str]] = field(default_factory=set)  # keys of the mapping, and attributes that suit them
    final_calls: int = 0  # of tools that only hand over the answer, and show nothing about the others
    redacted: int = 0
    answered: int = 0  # model calls that did not fail
    with_usage: int = 0
    with_finish: int = 0
    with_reply: int = 0
    asked_for_tools: int = 0
    overflowed: int = 0  # spans that lost attributes
    blocks: int = 0  # of `watch.run()`
    loose_calls: int = 0  # model and tool calls that no block has stamped
    scored: int = 0
    with_features: int = 0
    delays: list[float] = field(default_factory=list)
    trees: dict[str, Tree] = field(default_factory=dict)

    def add(self, step: Step, prices: Prices) -> None:
        self.kinds[step.kind] += 1
        self.overflowed += step.dropped_attributes > 0
        self.blocks += step.source == BLOCK_SCOPE
        self.loose_calls += step.kind in ("model", "tool") and not step.run_id
        self.scored += bool(step.scores)
        self.with_features += bool(step.features)
        if step.unread and len(self.unread) < MAX_NAMES:
            self.unread.update(step.unread.items())
        if step.dialect:
            self.dialects[step.dialect] += 1
        if step.arrival != step.end and len(self.delays) < SAMPLE_DELAYS:
            self.delays.append(step.arrival - step.end)
        if step.final:
            self.final_calls += 1
        elif step.kind == "tool":
            self._add_tool(step)
        elif step.kind == "model" and not (step.failed or step.paused):
            self.answered += 1
            self.with_usage += step.input_tokens is not None
            self.with_finish += bool(step.finish or step.max_tokens)
            self.asked_for_tools += step.finish == "tool_calls"
        if step.dialogue:
            self._add_dialogue(step.dialogue)
        counted = step.input_tokens or step.output_tokens
        named = step.model or step.kind in ("model", "embedding")
        if counted and named and len(self.unpriced) < MAX_NAMES and prices.cost(step) is None:
            self.unpriced.add(step.model or step.name)

    def _add_dialogue(self, dialogue: Dialogue) -> None:
        self.with_reply += dialogue.reply is not None
        for exchange in dialogue.exchanges if len(self.told_tools) < MAX_NAMES else ():
            self.told_tools.add(exchange.tool)
            if exchange.arguments and exchange.result:
                self.told_in_full.add(exchange.tool)

    def _add_tool(self, step: Step) -> None:
        # A nameless span tells again of a call that another span names.
        if step.name == "tool" or (len(self.tools) >= MAX_NAMES and step.name not in self.tools):
            return
        self.tools.add(step.name)
        self.tool_dialects[step.dialect] += 1
        self.redacted += step.redacted
        if step.arguments is not None:
            self.with_arguments.add(step.name)
        if not (step.failed or step.paused):
            self.succeeded.add(step.name)
            if step.result is not None or step.empty:
                self.with_results.add(step.name)


def survey(steps: Iterable[Step], prices: Prices) -> dict[str, Survey]:
    agents: dict[str, Survey] = defaultdict(Survey)
    trees: dict[str, Tree] = {}
    for seen, step in enumerate(steps):
        agents[step.agent].add(step, prices)
        if seen < SAMPLE_SPANS and step.trace_id not in trees:
            trees[step.trace_id] = Tree()
        if tree := trees.get(step.trace_id):
            tree.spans.add(step.span_id)
            tree.note_content(step)
            if step.parent_id and step.span_id != step.run_id:
                tree.parents.add(step.parent_id)
            else:
                tree.rooted = True
            tree.wrapped = tree.wrapped or step.kind in ("agent", "workflow")
            if step.source == BLOCK_SCOPE:
                tree.blocks_end = max(tree.blocks_end, step.end)
            if step.kind in ("model", "tool"):
                tree.calls += 1
                if step.run_id:
                    tree.last_call = max(tree.last_call, step.start)
                tree.agent = tree.agent or step.agent
    for trace_id, tree in trees.items():
        if tree.agent:
            agents[tree.agent].trees[trace_id] = tree
    return agents
