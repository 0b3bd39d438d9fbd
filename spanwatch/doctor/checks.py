"""Each check looks at an agent's survey, and names a problem, its cure and the detectors that suffer."""

import json
from collections.abc import Callable, Collection
from statistics import quantiles

from msgspec import Struct

from spanwatch.doctor import cures
from spanwatch.doctor.survey import Shown, Survey, Tree

_TOOL_DETECTORS = ("loop", "empty_result", "tool_failure_rate")
_REPEAT_DETECTORS = ("loop", "struggle")
_USAGE_DETECTORS = ("cost_spike", "budget")
_SLOW_EXPORT = 1.5  # seconds
_WRONG_CLOCK = 30.0
_CHANCE = 1e-4  # that an agent which samples nothing is said to
_FEW = 0.1  # of traces: so many may lack something by chance


class Problem(Struct):
    code: str
    summary: str
    cure: str
    blinds: tuple[str, ...] = ()  # detectors that cannot work
    limits: tuple[str, ...] = ()  # detectors that see only a part
    settings: str = ""  # TOML that cures it


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(sorted(names)[:5]) + more


def unread_content(agent: Survey) -> Problem | None:
    if not agent.unread:
        return None
    signs = [f"{attribute} looks like {cures.FACTS[fact]}" for fact, attribute in sorted(agent.unread)[:5]]
    return Problem("unread_content", f"Content is there but is not read: {', and '.join(signs)}.", cures.MAPPING)


def no_tools(agent: Survey) -> Problem | None:
    if agent.kinds["tool"] > agent.final_calls or agent.told_in_full or not agent.asked_for_tools:
        return None
    blind = {"loop": not agent.with_reply, "empty_result": True, "tool_failure_rate": not agent.told_tools}
    return Problem(
        "no_tool_spans",
        "The model asks for tools, but neither a tool span nor a prompt shows their results.",
        "Instrument the agent's framework as well as its model client, or open a span around each tool call with"
        " gen_ai.operation.name=execute_tool and gen_ai.tool.name. Your own names go under [mapping]."
        " Or switch on the capture of messages in the model client's instrumentation.",
        blinds=tuple(name for name in _TOOL_DETECTORS if blind[name]),
        limits=_TOOL_DETECTORS,
    )


def content_off(agent: Survey) -> Problem | None:
    no_arguments, no_results = agent.tools - agent.with_arguments, agent.succeeded - agent.with_results
    # One tool may take no arguments, or return nothing. It is a fault if it shows neither, or if all do.
    all_results = bool(no_results) and not agent.with_results
    if not (all_results or no_arguments & no_results or (no_arguments and not agent.with_arguments)):
        return None
    missing = "arguments and results" if no_arguments and no_results else "results" if no_results else "arguments"
    tools = no_arguments | no_results if all_results else (no_arguments & no_results or no_arguments)
    cure = cures.CONTENT.get(agent.tool_dialects.most_common(1)[0][0], cures.ANY_CONTENT)
    limits = ("empty_result",) if no_results and not all_results else ()
    return Problem(
        "content_off",
        f"The {missing} of {_some(tools)} are {'redacted' if agent.redacted else 'not on the spans'}.",
        "Map the attributes that are not read first." if agent.unread else f"{cure} {cures.PRIVACY}",
        blinds=("empty_result",) if all_results else (),
        limits=limits if tools <= agent.told_in_full else (*_REPEAT_DETECTORS, *limits),
    )


def _lacking(trees: list[Tree], wanted: Shown) -> str | None:
    """Says how many of the traces lack something, if some have it and more than a few do not."""
    without = sum(wanted not in tree.shown for tree in trees)
    return f"{without:,} of {len(trees):,} traces" if len(trees) * _FEW < without < len(trees) else None


def content_in_part(agent: Survey) -> Problem | None:
    """Content is switched on in each process, so one replica can make an agent's spans look whole."""
    trees = agent.trees.values()
    lacking = {
        "tool arguments": _lacking([tree for tree in trees if tree.tools & agent.with_arguments], "arguments"),
        "tool results": _lacking([tree for tree in trees if tree.tools & agent.with_results], "results"),
    }
    limits: tuple[str, ...] = (*_REPEAT_DETECTORS, "empty_result") if lacking["tool results"] else _REPEAT_DETECTORS
    if agent.kinds["tool"] == agent.final_calls:  # then all that is known of tools comes from messages
        lacking = {"messages": _lacking([tree for tree in trees if tree.answered], "messages")}
        limits = (*_TOOL_DETECTORS, "struggle")
    signs = [f"{count} lack {what}" for what, count in lacking.items() if count]
    if not signs:
        return None
    return Problem(
        "content_in_part",
        f"{', and '.join(signs)}.",
        f"Switch on the capture of content in every process of this agent. {cures.PRIVACY}",
        limits=limits,
    )


def no_usage(agent: Survey) -> Problem | None:
    if agent.with_usage == agent.answered:
        return None
    cure = (
        "When streaming from OpenAI's API, pass stream_options={'include_usage': True}."
        " Your own attributes go under [mapping] as `input_tokens` and `output_tokens`."
    )
    return Problem(
        "no_usage",
        f"{agent.answered - agent.with_usage:,} of {agent.answered:,} model spans have no token counts.",
        "Cure the dropped attributes first." if agent.overflowed else cure,
        blinds=() if agent.with_usage else ("cost_spike",),
        limits=_USAGE_DETECTORS,
    )


def no_finish(agent: Survey) -> Problem | None:
    some = _lacking([tree for tree in agent.trees.values() if tree.answered], "finish")
    if not agent.answered or (agent.with_finish and not some):
        return None
    which = f"In {some}, no" if some else "No"
    return Problem(
        "no_finish_reason",
        f"{which} model span has a finish reason or a token limit, so a cut output goes unseen.",
        "Set max_tokens on each request, or gen_ai.response.finish_reasons on its span."
        " Your own attribute goes under [mapping] as `finish`.",
        limits=("truncation",),
    )


def dropped_attributes(agent: Survey) -> Problem | None:
    if not agent.overflowed:
        return None
    return Problem(
        "dropped_attributes",
        f"The SDK dropped attributes from {agent.overflowed:,} spans. A count that was lost is unknown, not zero.",
        "Set OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=4096.",
        limits=(*_USAGE_DETECTORS, "truncation") if agent.with_usage < agent.answered else (),
    )


def unpriced(agent: Survey) -> Problem | None:
    if not agent.unpriced:
        return None
    table = f"[prices.models.{json.dumps(min(agent.unpriced), ensure_ascii=False)}]"
    return Problem(
        "unpriced_model",
        f"There is no price for {_some(agent.unpriced)}. Such calls are watched in tokens, and left out of costs.",
        f"Add {table} to the settings, with `input` and `output` in dollars a million tokens, or in a `currency`.",
        limits=_USAGE_DETECTORS,
    )


def late_spans(agent: Survey) -> Problem | None:
    if len(agent.delays) < 3:
        return None
    quickest, usual = min(agent.delays), quantiles(agent.delays, n=4, method="inclusive")[2]
    if abs(quickest) > _WRONG_CLOCK:
        return Problem(
            "wrong_clock",
            f"Spans arrive at least {quickest:,.0f} s after they end."
            if quickest > 0
            else f"Spans arrive up to {-quickest:,.0f} s before they end.",
            "Unless these spans are a backlog, synchronise the clock of the agent's machine.",
        )
    if usual < _SLOW_EXPORT:
        return None
    cure = next((cures.DELAY[name] for name in agent.dialects if name in cures.DELAY), cures.ANY_DELAY)
    return Problem(
        "export_delay",
        f"A quarter of the spans arrive over {usual:.1f} s after they end, and a kill comes that much later.",
        f"{cure} In a Collector's batch processor, set `timeout: 100ms`.",
    )


def sampling(agent: Survey) -> Problem | None:
    """The SDKs' ratio samplers keep the traces whose ids end in a low number, so the ids that came show the ratio."""
    # Java takes the number's absolute value; the other SDKs read it unsigned.
    numbers = [int(trace_id[16:], 16) for trace_id in agent.trees]
    share = min(max(numbers, default=0), 2 * max((min(n, 2**64 - n) for n in numbers), default=0)) / 2**64
    if share < 1e-6 or share ** len(numbers) > _CHANCE:  # ids that small were counted, not drawn
        return None
    return Problem(
        "sampling",
        f"By their ids, only about {share:.1%} of traces are exported. The other runs are not watched at all.",
        "Set OTEL_TRACES_SAMPLER=always_on (in Spring Boot, management.tracing.sampling.probability=1.0),"
        " and sample after spanwatch, in a Collector pipeline of its own.",
        limits=(*_USAGE_DETECTORS, "tool_failure_rate"),
    )


def broken_context(agent: Survey) -> Problem | None:
    alone = sum(tree.calls == 1 and not tree.wrapped and tree.rooted for tree in agent.trees.values())
    if alone < 3 or alone < len(agent.trees) / 2 or not (agent.kinds["tool"] or agent.asked_for_tools):
        return None
    return Problem(
        "broken_context",
        f"{alone:,} of {len(agent.trees):,} traces hold a single call, so the steps of a run are not seen together.",
        "Open one span around each run, as `with watch.run(...)` does. Carry its context into threads with"
        " contextvars.copy_context().run, and into other services with the traceparent header.",
        blinds=("loop",) if alone == len(agent.trees) and not agent.told_in_full else (),
        limits=("loop", *_USAGE_DETECTORS),
    )


def calls_after_block(agent: Survey) -> Problem | None:
    outlived = sum(tree.rooted and 0 < tree.blocks_end < tree.last_call for tree in agent.trees.values())
    signs = []
    if outlived:
        signs.append(f"{outlived:,} of {len(agent.trees):,} traces make calls after their watch.run() block has ended.")
    if agent.blocks and agent.loose_calls:
        calls = agent.kinds["model"] + agent.kinds["tool"]
        signs.append(
            f"{agent.loose_calls:,} of {calls:,} calls come after a watch.run() block has ended, or have none."
        )
    if not signs:
        return None
    return Problem(
        "calls_after_block",
        " ".join([*signs, "No kill can stop those calls."]),
        "Keep the block open until the work is done. For a streamed response, decorate the endpoint or its generator"
        " with @watch.run(), or add WatchMiddleware. Give background work a block of its own.",
    )


def lost_spans(agent: Survey) -> Problem | None:
    torn = sum(tree.rooted and not tree.parents <= tree.spans for tree in agent.trees.values())
    if torn <= len(agent.trees) * _FEW:
        return None
    return Problem(
        "lost_spans",
        f"{torn:,} of {len(agent.trees):,} traces have ended, but lack the parents of some of their spans.",
        "Export every service of a trace, filter no spans out on the way, raise OTEL_BSP_MAX_QUEUE_SIZE,"
        " and call force_flush() before the process exits.",
    )


CHECKS: tuple[Callable[[Survey], Problem | None], ...] = (
    *(unread_content, no_tools, content_off, content_in_part, dropped_attributes, no_usage, no_finish, unpriced),
    *(late_spans, sampling, broken_context, calls_after_block, lost_spans),
)
