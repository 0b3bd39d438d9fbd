"""Frameworks and SDKs that write spans of their own."""

from spanwatch.spans import wrappers
from spanwatch.spans.dialects.table import DETAILS, Dialect, kinds, prefixed

CLAUDE_CODE = Dialect(
    name="claude_code",
    names={
        "claude_code.interaction": "agent",
        "claude_code.llm_request": "model",
        "claude_code.tool": "tool",
        "claude_code.tool.execution": "tool",  # the same call again, and the only span that knows of its failure
        "claude_code.tool.blocked_on_user": "approval",
        "claude_code.hook": "other",
    },
    arguments=("tool_input", "full_command"),
    result=prefixed("tool.output/", "output content diff"),
    error_type="error_class",
    actor="agent_id",
    tool_call_id="tool_use_id",
    first_token_ms="ttft_ms",
    cache_ttl="cache_ttl",
    scopes=("com.anthropic.claude_code*",),
    cache_beside_keys=("input_tokens",),
)

SPRING_AI = Dialect(
    name="spring_ai",
    kinds={"spring.ai.kind": kinds(agent="chat_client", tool="tool_call", retrieval="vector_store", other="advisor")},
    tool="spring.ai.tool.definition.name",
    tool_call_id="spring.ai.tool.call.id",
    arguments="spring.ai.tool.call.arguments",
    result=("spring.ai.tool.call.result", "db.vector.query.response.documents"),
    dimensions={"session": "spring.ai.chat.client.conversation.id"},
    markers=("spring.ai.kind",),
    unwrap=(wrappers.spring_ai,),
)

# Spring AI's model spans have no marker, and share their scope with all else that the application observes.
SPRING_BOOT = Dialect(
    name="spring_boot",
    scopes=("org.springframework.boot",),
    cache_beside_providers=("anthropic", "bedrock_converse"),
    running_sums_unless=("gen_ai.usage.cache_read.input_tokens", "gen_ai.request.stream"),  # which came with 2.0
)

STRANDS = Dialect(
    name="strands",
    names={"execute_tool handoff_to_agent": "handoff"},
    first_token_ms="gen_ai.server.time_to_first_token",
    arguments=DETAILS + "gen_ai.input.messages",
    result=DETAILS + "gen_ai.output.messages",
    status="gen_ai.tool.status",
    scopes=("strands*",),
    markers=("gen_ai.event.start_time",),
    unwrap=(wrappers.content_blocks,),
)

GOOGLE_ADK = Dialect(
    name="google_adk",
    names={"execute_tool (merged*": "other", "execute_tool transfer_to_agent": "handoff", "invocation": "workflow"},
    final_tools=("set_model_response", "exit_loop"),
    prompt="gcp.vertex.agent.llm_request",
    response="gcp.vertex.agent.llm_response",
    arguments="gcp.vertex.agent.tool_call_args",
    result="gcp.vertex.agent.tool_response",
    dimensions={"session": "gcp.vertex.agent.session_id"},
    scopes=("gcp.vertex.agent", "google.adk*"),
    markers=("gcp.vertex.agent.event_id",),
    unwrap=(wrappers.google_adk,),
    maybe_calls=("call_llm",),
)

AGENT_FRAMEWORK = Dialect(
    name="agent_framework",
    names={"workflow.run": "workflow", "executor.process*": "step"},
    scopes=("agent_framework", "*Microsoft.Agents.AI*"),
    markers=("agent_framework.function.invocation.duration",),
    unwrap=(wrappers.agent_framework,),
    traces_tools=True,
)

PYDANTIC_AI = Dialect(
    name="pydantic_ai",
    names={"agent run": "agent", "running tools": "step", "running output function": "step"},
    cached_input_tokens=prefixed("gen_ai.usage.details.", "cache_read_tokens cache_read_input_tokens cached_tokens"),
    cache_write_tokens=prefixed("gen_ai.usage.details.", "cache_write_tokens cache_creation_input_tokens"),
    cost_usd="operation.cost",
    arguments="tool_arguments",
    result="tool_response",
    final_tools="final_result",
    dimensions={"session": "pydantic_ai.root_conversation_id"},
    scopes=("pydantic-ai",),
    omits_null=True,
    traces_tools=True,
)

VERCEL_AI = Dialect(
    name="vercel_ai",
    kinds={
        "ai.operationId": kinds(
            agent="ai.generateText ai.streamText ai.generateObject ai.streamObject",
            model="ai.generateText.doGenerate ai.streamText.doStream"
            " ai.generateObject.doGenerate ai.streamObject.doStream",
            step="ai.embed ai.embedMany",
            embedding="ai.embed.doEmbed ai.embedMany.doEmbed",
            tool="ai.toolCall",
        )
    },
    model=("ai.response.model", "ai.model.id"),
    provider="ai.model.provider",
    response_id="ai.response.id",
    input_tokens=prefixed("ai.usage.", "inputTokens promptTokens tokens"),
    output_tokens=prefixed("ai.usage.", "outputTokens completionTokens"),
    cached_input_tokens=prefixed("ai.usage.", "inputTokenDetails.cacheReadTokens cachedInputTokens"),
    cache_write_tokens="ai.usage.inputTokenDetails.cacheWriteTokens",
    reasoning_tokens="ai.usage.reasoningTokens",
    total_tokens="ai.usage.totalTokens",
    finish="ai.response.finishReason",
    max_tokens=prefixed("ai.settings.", "maxOutputTokens maxTokens"),
    first_token_ms=("ai.response.msToFirstChunk", "ai.stream.msToFirstChunk"),
    prompt="ai.prompt.messages",
    response_text=prefixed("ai.response.", "text object"),
    response_calls="ai.response.toolCalls",
    tool="ai.toolCall.name",
    tool_call_id="ai.toolCall.id",
    arguments=prefixed("ai.toolCall.", "args input"),
    result=prefixed("ai.toolCall.", "result output"),
    actor="ai.telemetry.functionId",
    dimensions={"session": "ai.telemetry.metadata.sessionId", "user": "ai.telemetry.metadata.userId"},
    scopes=("gen_ai",),
    markers=("ai.operationId",),
    traces_tools=True,
)

GEMINI_CLI = Dialect(
    name="gemini_cli",
    kinds={
        "gen_ai.operation.name": kinds(
            model="llm_call", tool="tool_call", agent="user_prompt agent_call", other="schedule_tool_calls"
        )
    },
    tool_call_id="gen_ai.tool.call_id",
    scopes=("gemini-cli",),
    unwrap=(wrappers.gemini_cli,),
    traces_tools=True,
)

LLAMA_INDEX = Dialect(
    name="llama_index",
    names={"*._prepare_chat_with_tools": "other"},  # marked as a model call, but it only builds the request
    scopes=("*llama_index*",),
    unwrap=(wrappers.llama_index,),
)

OPENCLAW = Dialect(
    name="openclaw",
    names={"openclaw.model.usage": "step", "openclaw.model.failover": "other"},  # the first is a run's total
    model="openclaw.model",
    provider="openclaw.provider",
    first_token_ms="openclaw.model_call.time_to_first_byte_ms",
    input_tokens="openclaw.tokens.input",
    output_tokens="openclaw.tokens.output",
    cached_input_tokens="openclaw.tokens.cache_read",
    cache_write_tokens="openclaw.tokens.cache_write",
    arguments="openclaw.content.tool_input",
    result="openclaw.content.tool_output",
    scopes=("openclaw",),
    cache_beside_keys=("openclaw.tokens.input",),
)

PIPECAT = Dialect(
    name="pipecat",
    kinds={"gen_ai.operation.name": kinds(other="llm_setup llm_tool_call", tool="llm_tool_result")},  # realtime
    first_token_seconds="metrics.ttfb",
    tool="tool.function_name",
    status="tool.result_status",
    scopes=("pipecat*",),
)

LITELLM = Dialect(
    name="litellm",
    names={"raw_gen_ai_request": "other"},
    cost_usd=("gen_ai.cost.total_cost", "litellm.cost.total"),
    dimensions={"user": ("litellm.end_user.id", "llm.user"), "tenant": "litellm.team.id"},
    scopes=("litellm",),
)

MCP = Dialect(
    name="mcp",
    kinds={"mcp.method.name": kinds(tool="tools/call", retrieval="resources/read")},
    markers=("mcp.method.name",),
    unwrap=(wrappers.content_blocks,),
)
