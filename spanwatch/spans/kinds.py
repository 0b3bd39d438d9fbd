"""The kind and name of a span that no table speaks of, as in hand-written instrumentation."""

import re

from spanwatch.content.values import plain_name
from spanwatch.protocol.step import Kind
from spanwatch.spans.vocabulary import EVALUATION, Plan

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])").findall
_MODEL_WORDS = {"llm", "chat", "completion", "completions", "generate", "generation", "inference", "model", "messages"}
_STEP_WORDS = {"step", "iteration", "turn", "cycle"}
_AGENT_WORDS = {"agent", "workflow", "crew"}
_OWNER = r"(?:(?:gen ai|agent|app) )"
# Matched at the start of a name's words. A wrong guess would make runs of ordinary traffic, so they are narrow.
_BY_NAME: tuple[tuple[re.Pattern[str], Kind], ...] = (
    (re.compile(r"(gen ai |agent )(workflow)\b|invoke workflow\b"), "workflow"),
    (re.compile(r"(gen ai )?agent (step|iteration|turn|cycle)\b"), "step"),
    (re.compile(r"(invoke|run) agent\b|(gen ai )?agent( (run|request|invoke|task|session|loop|execute))?$"), "agent"),
    (re.compile(r"execute tool\b|(gen ai|agent) tool\b|tool (call|exec|execute|execution)\b"), "tool"),
    (re.compile(r"(llm|gen ai) (call|request|chat|completion)$|call llm$"), "model"),
    (re.compile(rf"{_OWNER}?hand ?off\b"), "handoff"),
    (re.compile(rf"{_OWNER}?(human )?approval\b"), "approval"),
    (re.compile(rf"{_OWNER}?guardrails?\b"), "guardrail"),
    (re.compile(rf"{_OWNER}?sandbox\b"), "sandbox"),
    (re.compile(rf"{_OWNER}?(retrieval|retriever|rag)\b"), "retrieval"),
    (re.compile(rf"{_OWNER}?(evaluation|eval)\b"), "evaluation"),
)
_AROUND_SUBJECT = re.compile(
    r"^(?:execute_tool|invoke_agent|invoke_workflow|chat|generate_content|text_completion|embeddings) "
    r"|^(?:gen_ai\.|agent\.)?tool(?:_call)?[ .:]+|^(?:MCP \w+ )?tools/call ?|^delegate |^claude_code\.tool.*|\.tool$"
)


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORDS(name)]


def guess_kind(name: str, plan: Plan) -> Kind:
    words = words_of(name)
    phrase = " ".join(words)
    named = next((kind for pattern, kind in _BY_NAME if pattern.match(phrase)), None)
    keys = plan.keys
    counted = keys["input_tokens"] or keys["output_tokens"] or keys["usage"]
    wraps = named in ("workflow", "agent", "step")

    if keys["tool"] and not counted and (not wraps or keys["arguments"] or keys["result"]):
        return "tool"
    if named and (wraps or not counted):
        return named
    if counted or (keys["model"] and plan.present.isdisjoint(("http.method", "http.request.method"))):
        if any(word.startswith("embed") for word in words):
            return "embedding"
        if not _MODEL_WORDS.isdisjoint(words):
            return "model"
    if counted:
        if not _AGENT_WORDS.isdisjoint(words):
            return "agent"
        # Usage with no model named is most likely a sum, which counts only where no model call does.
        return "model" if keys["model"] and _STEP_WORDS.isdisjoint(words) else "step"
    if EVALUATION + "name" in plan.present:
        return "evaluation"
    return "step" if "step.index" in plan.present else "other"


def name_from(span_name: str, kind: Kind) -> str:
    """The name of the tool, model or agent, where only the span's name holds it."""
    if kind == "other":  # such a span's name may go on with a path, a key or a query
        return plain_name(span_name).partition(" ")[0] if span_name[:1].isalpha() else ""
    return plain_name(_AROUND_SUBJECT.sub("", span_name))
