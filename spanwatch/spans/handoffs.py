"""Reads who hands the work over to whom.

A tool's name is not enough to tell a handoff: `transfer_to_savings` may move money.
"""

import re

from spanwatch.content.results.reduction import reduce_arguments
from spanwatch.content.values import Attributes, Decode, label
from spanwatch.protocol.step import Step
from spanwatch.spans.calls import Calls
from spanwatch.spans.usage import Filler
from spanwatch.spans.vocabulary import METADATA, Plan

_BUILT_IN = ("transfer_to_agent", "handoff_to_agent")  # Google ADK and Strands
_TRANSFER = re.compile(r"(?:transfer|handoff)_(?:back_)?to_").match
_LANGGRAPH_RESULT = re.compile(r"Successfully transferred (?:back )?to ([\w -]+)").fullmatch
_OPENAI_RESULT = re.compile(r"""\{["']assistant["']: ?["'][^"']{1,100}["']\}""").fullmatch
_LANGGRAPH_COMMAND = re.compile(r"""\bgoto"?[:=] ?(?!\[\]|\(\)|null|None)["'\[{A-Z]""").search
_LANGGRAPH_AGENT = re.compile(r'"lc_agent_name": ?"([^"\\]+)"').search


def is_handoff(tool: str, result: object) -> bool:
    """Whether a call's name and result are those that a framework gives a handoff."""
    if tool in _BUILT_IN:
        return True
    if type(result) is not str:
        return False
    if _TRANSFER(tool) and (said := _LANGGRAPH_RESULT(result)):
        return tool.lower().endswith(said[1].lower().replace(" ", "_"))
    return _OPENAI_RESULT(result) is not None


def fillers(decode: Decode, plan: Plan, template: Step, calls: Calls) -> list[Filler]:
    """For a handoff's span, or a tool's that may prove to be one."""
    result_key = plan.first("result")

    def read_handoff(step: Step, attributes: Attributes) -> None:
        call = calls.read(attributes)
        step.redacted = call.redacted
        if call.arguments is not None:
            step.arguments = reduce_arguments(call.arguments)

    def read_giver(step: Step, attributes: Attributes) -> None:
        """OpenInference puts the giver in the input, and the taker in the name and the output."""
        call = calls.read(attributes)
        if type(call.arguments) is str and type(call.result) is str and step.name.endswith(call.result):
            step.actor = label(call.arguments)

    def recognise(step: Step, attributes: Attributes) -> None:
        goes_on = _LANGGRAPH_COMMAND(str(decode(attributes[result_key])))
        if goes_on or is_handoff(step.name, calls.read(attributes).result):
            step.kind, step.call_id, step.result, step.empty = "handoff", "", None, False
            if METADATA in plan.present and (giver := _LANGGRAPH_AGENT(str(decode(attributes[METADATA])))):
                step.actor = label(giver[1])

    if template.kind == "handoff":
        return [read_handoff, read_giver] if template.dialect == "openinference" else [read_handoff]
    return [recognise] if template.kind == "tool" and result_key and _TRANSFER(template.name) else []
