"""How each framework writes its spans. To add one, add a table here and a capture to the tests.

Real spans mix dialects, so the names of all tables apply to every span, earlier tables first. Only a dialect's
oddities wait until a span shows one of its scopes or markers.
"""

from collections.abc import Callable
from dataclasses import dataclass

from spanwatch.spans import wrappers
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.step import Kind


@dataclass(frozen=True)
class Dialect:
    name: str
    mapping: Mapping
    scopes: tuple[str, ...] = ()  # its instrumentation scopes, with * for any text
    markers: tuple[str, ...] = ()  # attributes that only it writes
    unwrap: tuple[Callable[[wrappers.ToolCall], None], ...] = ()
    ignores: tuple[str, ...] = ()  # attributes that mean something else in this dialect
    cache_beside_input: bool = False
    maybe_calls: tuple[str, ...] = ()  # model spans that are also opened when a callback answers in the model's place


def _kinds(**values: str) -> dict[str, Kind]:
    """From `model="chat completion"` to a table of those words."""
    return {word: kind for kind, words in values.items() for word in words.split()}  # type: ignore[misc]


def _keys(prefix: str, endings: str) -> tuple[str, ...]:
    return tuple(prefix + ending for ending in endings.split())


_DETAILS = "gen_ai.client.inference.operation.details/"

CLAUDE_CODE = Dialect(
    "claude_code",
    Mapping(
        names={
            "claude_code.interaction": "agent",
            "claude_code.llm_request": "model",
            "claude_code.tool": "tool",
            "claude_code.tool.execution": "tool",  # the same call again, and the only span that knows of its failure
            "claude_code.tool.blocked_on_user": "approval",
            "claude_code.hook": "other",
        },
        arguments=("tool_input", "full_command"),
        result=_keys("tool.output/", "output content diff"),
        error_type="error_class",
        actor="agent_id",
        tool_call_id="tool_use_id",
        first_token_ms="ttft_ms",
    ),
    scopes=("com.anthropic.claude_code*",),
    cache_beside_input=True,
)

SPRING_AI = Dialect(
    "spring_ai",
    Mapping(
        kinds={
            "spring.ai.kind": _kinds(agent="chat_client", tool="tool_call", retrieval="vector_store", other="advisor")
        },
        tool="spring.ai.tool.definition.name",
        tool_call_id="spring.ai.tool.call.id",
        arguments="spring.ai.tool.call.arguments",
        result=("spring.ai.tool.call.result", "db.vector.query.response.documents"),
        dimensions={"session": "spring.ai.chat.client.conversation.id"},
    ),
    markers=("spring.ai.kind",),
)

STRANDS = Dialect(
    "strands",
    Mapping(
        names={"execute_tool handoff_to_agent": "handoff"},
        first_token_ms="gen_ai.server.time_to_first_token",
        arguments=_DETAILS + "gen_ai.input.messages",
        result=_DETAILS + "gen_ai.output.messages",
        status="gen_ai.tool.status",
    ),
    scopes=("strands*",),
    markers=("gen_ai.event.start_time",),
    unwrap=(wrappers.message_parts, wrappers.content_blocks),
)

GOOGLE_ADK = Dialect(
    "google_adk",
    Mapping(
        names={"execute_tool (merged*": "other", "execute_tool transfer_to_agent": "handoff", "invocation": "workflow"},
        final_tools=("set_model_response", "exit_loop"),
        arguments="gcp.vertex.agent.tool_call_args",
        result="gcp.vertex.agent.tool_response",
        dimensions={"session": "gcp.vertex.agent.session_id"},
    ),
    scopes=("gcp.vertex.agent", "google.adk*"),
    markers=("gcp.vertex.agent.event_id",),
    unwrap=(wrappers.google_adk,),
    maybe_calls=("call_llm",),
)

AGENT_FRAMEWORK = Dialect(
    "agent_framework",
    Mapping(names={"workflow.run": "workflow", "executor.process*": "step"}),
    scopes=("agent_framework", "*Microsoft.Agents.AI*"),
    markers=("agent_framework.function.invocation.duration",),
    unwrap=(wrappers.agent_framework,),
)

PYDANTIC_AI = Dialect(
    "pydantic_ai",
    Mapping(
        names={"agent run": "agent", "running tools": "step", "running output function": "step"},
        cached_input_tokens=_keys("gen_ai.usage.details.", "cache_read_tokens cache_read_input_tokens cached_tokens"),
        cache_write_tokens=_keys("gen_ai.usage.details.", "cache_write_tokens cache_creation_input_tokens"),
        cost_usd="operation.cost",
        arguments="tool_arguments",
        result="tool_response",
        final_tools="final_result",
        dimensions={"session": "pydantic_ai.root_conversation_id"},
    ),
    scopes=("pydantic-ai",),
)

VERCEL_AI = Dialect(
    "vercel_ai",
    Mapping(
        kinds={
            "ai.operationId": _kinds(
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
        input_tokens=_keys("ai.usage.", "inputTokens promptTokens tokens"),
        output_tokens=_keys("ai.usage.", "outputTokens completionTokens"),
        cached_input_tokens=_keys("ai.usage.", "inputTokenDetails.cacheReadTokens cachedInputTokens"),
        cache_write_tokens="ai.usage.inputTokenDetails.cacheWriteTokens",
        reasoning_tokens="ai.usage.reasoningTokens",
        total_tokens="ai.usage.totalTokens",
        finish="ai.response.finishReason",
        max_tokens=_keys("ai.settings.", "maxOutputTokens maxTokens"),
        first_token_ms=("ai.response.msToFirstChunk", "ai.stream.msToFirstChunk"),
        prompt="ai.prompt.messages",
        tool="ai.toolCall.name",
        tool_call_id="ai.toolCall.id",
        arguments=_keys("ai.toolCall.", "args input"),
        result=_keys("ai.toolCall.", "result output"),
        actor="ai.telemetry.functionId",
        dimensions={"session": "ai.telemetry.metadata.sessionId", "user": "ai.telemetry.metadata.userId"},
    ),
    scopes=("gen_ai",),
    markers=("ai.operationId",),
)

LITELLM = Dialect(
    "litellm",
    Mapping(
        names={"raw_gen_ai_request": "other"},
        cost_usd=("gen_ai.cost.total_cost", "litellm.cost.total"),
        dimensions={"user": ("litellm.end_user.id", "llm.user"), "tenant": "litellm.team.id"},
    ),
    scopes=("litellm",),
)

MCP = Dialect(
    "mcp",
    Mapping(kinds={"mcp.method.name": _kinds(tool="tools/call", retrieval="resources/read")}),
    markers=("mcp.method.name",),
    unwrap=(wrappers.content_blocks,),
)

GEN_AI = Dialect(
    "gen_ai",
    Mapping(
        kinds={
            "gen_ai.operation.name": _kinds(
                model="chat text_completion generate_content completion acompletion responses aresponses call_llm",
                embedding="embeddings embedding aembedding embed",
                tool="execute_tool",
                agent="invoke_agent",
                workflow="invoke_workflow invoke_swarm invoke_graph",
                step="agent_step execute_task execute_event_loop_cycle plan",
                retrieval="retrieval retrieve vector_db_retrieve search_memory",
                handoff="handoff agent_handoff",
                approval="approval",
                guardrail="guardrail guardrail_check execute_guardrail apply_guardrail run_guardrail",
                sandbox="sandbox execute_code",
                evaluation="evaluation evaluate",
                other="create_agent",
            )
        },
        model=("gen_ai.response.model", "gen_ai.request.model"),
        provider=("gen_ai.provider.name", "gen_ai.system"),
        response_id="gen_ai.response.id",
        input_tokens=(
            *_keys("gen_ai.usage.", "input_tokens prompt_tokens"),
            "gen_ai.aggregated_usage.input_tokens",
            _DETAILS + "gen_ai.usage.input_tokens",
        ),
        output_tokens=(
            *_keys("gen_ai.usage.", "output_tokens completion_tokens"),
            "gen_ai.aggregated_usage.output_tokens",
            _DETAILS + "gen_ai.usage.output_tokens",
        ),
        cached_input_tokens=(
            *_keys("gen_ai.usage.", "cache_read.input_tokens cache_read_input_tokens cache_read_tokens cached_tokens"),
            *_keys("gen_ai.usage.", "cached_input_tokens input_tokens.cached input_tokens_details.cached_tokens"),
            "gen_ai.aggregated_usage.cache_read.input_tokens",
            _DETAILS + "gen_ai.usage.cache_read.input_tokens",
        ),
        cache_write_tokens=(
            *_keys("gen_ai.usage.cache_write", ".input_tokens _input_tokens _tokens"),
            *_keys("gen_ai.usage.cache_creation", ".input_tokens _input_tokens _tokens"),
            "gen_ai.usage.input_tokens.cache_write",
        ),
        reasoning_tokens=_keys("gen_ai.usage.", "reasoning.output_tokens reasoning_tokens"),
        total_tokens="gen_ai.usage.total_tokens",
        cost_usd=_keys("gen_ai.usage.", "cost cost_usd total_cost"),
        finish=(
            *_keys("gen_ai.response.", "finish_reasons finish_reason stop_reason"),
            "anthropic.message.stop_reason",
            "gen_ai.choice/finish_reason",
            _DETAILS + "gen_ai.response.finish_reasons",
        ),
        max_tokens=_keys("gen_ai.request.", "max_tokens max_output_tokens max_completion_tokens"),
        first_token_seconds=_keys("gen_ai.", "response.time_to_first_chunk latency.time_to_first_token"),
        prompt=(
            "gen_ai.input.messages",
            "gen_ai.prompt",
            "gen_ai.content.prompt/gen_ai.prompt",
            _DETAILS + "gen_ai.input.messages",
        ),
        response=("gen_ai.output.messages", _DETAILS + "gen_ai.output.messages"),
        tool="gen_ai.tool.name",
        tool_call_id="gen_ai.tool.call.id",
        arguments=(
            *_keys("gen_ai.tool.", "call.arguments arguments args input"),
            "gen_ai.retrieval.query.text",
            "gen_ai.tool.message/content",
        ),
        result=(
            *_keys("gen_ai.tool.", "call.result result output"),
            *_keys("gen_ai.", "output retrieval.documents choice/message"),
        ),
        error_type=("error.type", "exception/exception.type"),
        error_message=("exception/exception.message", "error.message"),
        actor="gen_ai.agent.name",
        workflow="gen_ai.workflow.name",
        dimensions={
            "session": ("session.id", "gen_ai.conversation.id"),
            "user": ("user.id", "enduser.id", "enduser.pseudo.id", "gen_ai.user.id"),
            "agent_version": ("gen_ai.agent.version", "agent.version", "service.version"),
            "prompt_version": "gen_ai.prompt.version",
            "environment": ("deployment.environment.name", "deployment.environment"),
        },
    ),
    markers=("gen_ai.operation.name", "gen_ai.request.model"),
)

OPENINFERENCE = Dialect(
    "openinference",
    Mapping(
        names={"handoff to *": "handoff"},
        kinds={
            "openinference.span.kind": _kinds(
                model="llm",
                embedding="embedding",
                tool="tool",
                agent="agent",
                step="chain reranker",
                retrieval="retriever",
                guardrail="guardrail",
                evaluation="evaluator",
                other="prompt",
            )
        },
        model=("llm.model_name", "embedding.model_name"),
        provider=("llm.provider", "llm.system"),
        input_tokens="llm.token_count.prompt",
        output_tokens="llm.token_count.completion",
        cached_input_tokens="llm.token_count.prompt_details.cache_read",
        cache_write_tokens="llm.token_count.prompt_details.cache_write",
        reasoning_tokens="llm.token_count.completion_details.reasoning",
        total_tokens="llm.token_count.total",
        cost_usd="llm.cost.total",
        finish="llm.finish_reason",
        prompt="input.value",
        request="llm.invocation_parameters",
        response="output.value",
        tool="tool.name",
        tool_call_id=("tool.id", "tool_call.id"),
        arguments="input.value",
        result="output.value",
        final_tools="final_answer",
        actor="agent.name",
        dimensions={"prompt_version": "llm.prompt_template.version"},
    ),
    scopes=("*openinference*",),
    markers=("openinference.span.kind",),
    unwrap=(wrappers.langchain, wrappers.python_call, wrappers.content_blocks, wrappers.openai_agents),
    ignores=("tool.parameters",),  # the tool's schema
)

OPENLLMETRY = Dialect(
    "openllmetry",
    Mapping(
        kinds={
            "llm.request.type": _kinds(model="chat completion acompletion", embedding="embedding aembedding"),
            "traceloop.span.kind": _kinds(
                workflow="workflow", step="task", agent="agent", tool="tool", handoff="handoff"
            ),
        },
        reasoning_tokens="llm.usage.reasoning_tokens",
        total_tokens="llm.usage.total_tokens",
        finish=("gen_ai.completion.0.finish_reason", "llm.response.finish_reason", "llm.response.stop_reason"),
        arguments="traceloop.entity.input",
        result="traceloop.entity.output",
        actor="traceloop.association.properties.lc_agent_name",
        workflow="traceloop.workflow.name",
        dimensions={
            "session": _keys("traceloop.association.properties.", "session_id thread_id conversation_id"),
            "user": "traceloop.association.properties.user_id",
            "tenant": _keys("traceloop.association.properties.", "tenant_id customer_id"),
            "prompt_version": "traceloop.prompt.version",
        },
    ),
    scopes=("opentelemetry.instrumentation.langchain", "@traceloop/*"),
    markers=("traceloop.span.kind", "traceloop.workflow.name", "llm.request.type"),
    unwrap=(wrappers.langchain, wrappers.python_call, wrappers.content_blocks, wrappers.openai_agents),
)

LANGFUSE = Dialect(
    "langfuse",
    Mapping(
        kinds={
            "langfuse.observation.type": _kinds(
                model="generation",
                embedding="embedding",
                agent="agent",
                tool="tool",
                step="chain",
                retrieval="retriever",
                evaluation="evaluator",
                guardrail="guardrail",
            )
        },
        model="langfuse.observation.model.name",
        usage="langfuse.observation.usage_details",
        cost_usd="langfuse.observation.cost_details",
        prompt="langfuse.observation.input",
        request="langfuse.observation.model.parameters",
        response="langfuse.observation.output",
        arguments="langfuse.observation.input",
        result="langfuse.observation.output",
        status="langfuse.observation.level",
        dimensions={
            "session": "langfuse.session.id",
            "user": "langfuse.user.id",
            "agent_version": ("langfuse.version", "langfuse.release"),
            "prompt_version": "langfuse.observation.prompt.version",
            "environment": "langfuse.environment",
        },
    ),
    markers=("langfuse.observation.type",),
    unwrap=(wrappers.langchain, wrappers.python_call),
)


def _either(prefixes: str, endings: str) -> tuple[str, ...]:
    """Each ending under each prefix, and last of all bare."""
    return tuple(key for prefix in (*prefixes.split(), "") for key in _keys(prefix, endings))


HAND_WRITTEN = Dialect(
    "hand_written",
    Mapping(
        kinds={"span.type": _kinds(model="llm", tool="tool", agent="agent")},
        model=_either("llm. llm.response. llm.request.", "model model_name"),
        input_tokens=(*_either("llm. llm.usage. usage.", "input_tokens prompt_tokens"), "llm.tokens.input"),
        output_tokens=(*_either("llm. llm.usage. usage.", "output_tokens completion_tokens"), "llm.tokens.output"),
        cached_input_tokens=(
            *_either("llm. llm.usage. usage.", "cache_read_tokens cache_read_input_tokens cached_tokens"),
            "llm.kv_cache.hit_tokens",
        ),
        cache_write_tokens=_either(
            "llm. llm.usage. usage.", "cache_write_tokens cache_creation_tokens cache_creation_input_tokens"
        ),
        total_tokens=_either("llm. usage.", "total_tokens"),
        cost_usd=(*_either("llm. llm.usage. tool.", "cost_usd"), "llm.cost", "cost.usd"),
        finish=_either("llm.", "finish_reason stop_reason"),
        max_tokens=_either("llm. llm.request.", "max_tokens"),
        first_token_ms=_keys("llm.", "ttft_ms time_to_first_token_ms"),
        tool="tool_name",
        tool_call_id=("tool.call_id", "tool.call.id", "tool_call_id"),
        arguments=_keys("tool.", "arguments args input parameters params"),
        result=_keys("tool.", "result output response"),
        result_count=_either("tool. app.tool. gen_ai.tool. retrieval.", "result_count result.count results_count"),
        status=(*_keys("tool.", "status execution_status success"), "success"),
        error_message=("tool.error", "tool.error_message", "error"),
        actor="agent_name",
        workflow="workflow.name",
        dimensions={
            "session": ("session_id", "conversation.id", "conversation_id"),
            "user": "user_id",
            "tenant": ("tenant.id", "tenant_id", "app.tenant.id", "tenant"),
            "department": ("department", "department.id", "department.name", "user.department", "tenant.department"),
            "task_type": ("task.type", "task_type", "agent.task_type", "agent.task.type", "workflow.type"),
            "agent_version": "agent_version",
            "prompt_version": ("prompt.version", "prompt_version"),
            "environment": ("environment", "app.environment"),
            "outcome": ("outcome", "agent.outcome", "task.outcome", "run.outcome", "workflow.outcome"),
        },
    ),
)

# A span belongs to the first of these whose scope or marker it has.
RECOGNISED = (
    *(CLAUDE_CODE, SPRING_AI, STRANDS, GOOGLE_ADK, AGENT_FRAMEWORK, PYDANTIC_AI, VERCEL_AI, LITELLM),
    *(OPENINFERENCE, OPENLLMETRY, LANGFUSE, MCP, GEN_AI),
)
# Names are tried in this order. Spring AI's kinds come first because it sets the standard attribute on wrappers too.
TABLES = (SPRING_AI, GEN_AI, *(dialect for dialect in RECOGNISED if dialect not in (SPRING_AI, GEN_AI)), HAND_WRITTEN)
