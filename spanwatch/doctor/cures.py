"""The settings that put tool content on spans and send spans sooner, by dialect."""

import tomlkit

CONTENT = {
    "agent_framework": "Set ENABLE_SENSITIVE_DATA=true.",
    "claude_code": "Set OTEL_LOG_TOOL_DETAILS=1 and OTEL_LOG_TOOL_CONTENT=1."
    " Even then only Bash and Read show their arguments: the hook `spanwatch-agent claude-code` sees all.",
    "gemini_cli": "Set telemetry.traces and telemetry.logPrompts to true in its settings.json.",
    "google_adk": "Set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY"
    " (in the older span format, ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS=true).",
    "langfuse": "Set LANGFUSE_OBSERVE_DECORATOR_IO_CAPTURE_ENABLED=true; leave capture_input and capture_output on.",
    "mcp": "MCP's own spans hold no content: instrument the agent's framework as well.",
    "openinference": "Unset OPENINFERENCE_HIDE_INPUTS and OPENINFERENCE_HIDE_OUTPUTS"
    " (for the OpenAI Agents SDK, set OPENAI_AGENTS_TRACE_INCLUDE_SENSITIVE_DATA=true).",
    "openllmetry": "Set TRACELOOP_TRACE_CONTENT=true.",
    "pydantic_ai": "Use InstrumentationSettings(include_content=True).",
    "spring_ai": "Set spring.ai.tools.observations.include-content=true.",
    "strands": "Remove gen_ai_unredacted_attributes from OTEL_SEMCONV_STABILITY_OPT_IN.",
    "vercel_ai": "Leave recordInputs and recordOutputs true in the telemetry options.",
}
ANY_CONTENT = (
    "Set gen_ai.tool.call.arguments and gen_ai.tool.call.result on tool spans,"
    " or name your own attributes as `arguments` and `result` under [mapping]."
)
DELAY = {"claude_code": "Set OTEL_TRACES_EXPORT_INTERVAL=100 (the default is 5000 ms)."}
ANY_DELAY = "Set OTEL_BSP_SCHEDULE_DELAY=100 (the default is 5000 ms)."
PRIVACY = "With spanwatch.agent.connect(), content is reduced to fingerprints before it leaves the process."
FACTS = {
    "prompt": "a model's messages",
    "response": "a model's output",
    "arguments": "a tool's arguments",
    "result": "a tool's result",
}
MAPPING = (
    "Add the mapping below to the settings, or its names to your own [mapping]."
    " If the agent uses spanwatch.agent, give connect(mapping=Mapping(...)) the same."
)


def mapping(unread: set[tuple[str, str]]) -> str:
    names = {fact: sorted(name for its, name in unread if its == fact) for fact in FACTS}
    return tomlkit.dumps({"mapping": {fact: found for fact, found in names.items() if found}}).strip()
