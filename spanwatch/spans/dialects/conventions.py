"""Conventions that many frameworks follow, and the names that people choose by hand."""

from spanwatch.spans import wrappers
from spanwatch.spans.dialects.table import DETAILS, Dialect, either, kinds, prefixed


def _media(side: str, medium: str) -> tuple[str, ...]:
    """The many spellings of a count of audio or image tokens."""
    older = {"input": "prompt", "output": "completion"}[side]
    return (
        *prefixed("gen_ai.usage.", f"{medium}.{side}_tokens {side}_{medium}_tokens {side}_tokens.{medium}"),
        *prefixed("gen_ai.usage.", f"{side}_tokens_details.{medium}_tokens {older}_tokens_details.{medium}_tokens"),
        *prefixed("gen_ai.usage.details.", f"{side}_{medium}_tokens {medium}_{older}_tokens"),
        *([f"gen_ai.usage.details.{medium}_candidates_tokens"] if side == "output" else []),
        f"llm.token_count.{older}_details.{medium}",
    )


def _cached_media(medium: str) -> tuple[str, ...]:
    endings = f"{medium}.cache_read.input_tokens input_cached_{medium}_tokens details.cache_{medium}_read_tokens"
    return prefixed("gen_ai.usage.", endings)


GEN_AI = Dialect(
    name="gen_ai",
    kinds={
        "gen_ai.operation.name": kinds(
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
    server=("server.address", "gen_ai.openai.api_base"),
    server_port="server.port",
    response_id="gen_ai.response.id",
    input_tokens=(
        *prefixed("gen_ai.usage.", "input_tokens prompt_tokens"),
        "gen_ai.aggregated_usage.input_tokens",
        DETAILS + "gen_ai.usage.input_tokens",
    ),
    output_tokens=(
        *prefixed("gen_ai.usage.", "output_tokens completion_tokens"),
        "gen_ai.aggregated_usage.output_tokens",
        DETAILS + "gen_ai.usage.output_tokens",
    ),
    cached_input_tokens=(
        *prefixed("gen_ai.usage.", "cache_read.input_tokens cache_read_input_tokens cache_read_tokens cached_tokens"),
        *prefixed("gen_ai.usage.", "cached_input_tokens input_tokens.cached input_tokens_details.cached_tokens"),
        "gen_ai.usage.input_cached_tokens",
        "gen_ai.aggregated_usage.cache_read.input_tokens",
        DETAILS + "gen_ai.usage.cache_read.input_tokens",
    ),
    cache_write_tokens=(
        *prefixed("gen_ai.usage.cache_write", ".input_tokens _input_tokens _tokens"),
        *prefixed("gen_ai.usage.cache_creation", ".input_tokens _input_tokens _tokens"),
        "gen_ai.usage.input_tokens.cache_write",
    ),
    cache_write_1h_tokens="gen_ai.usage.cache_creation.ephemeral_1h_input_tokens",
    reasoning_tokens=prefixed("gen_ai.usage.", "reasoning.output_tokens reasoning_tokens"),
    total_tokens="gen_ai.usage.total_tokens",
    input_audio_tokens=_media("input", "audio"),
    cached_audio_tokens=_cached_media("audio"),
    output_audio_tokens=_media("output", "audio"),
    input_image_tokens=_media("input", "image"),
    cached_image_tokens=_cached_media("image"),
    output_image_tokens=_media("output", "image"),
    web_searches=either(
        "gen_ai.usage. gen_ai.usage.details. llm.usage.", "server_tool_use.web_search_requests web_search_requests"
    ),
    service_tier=(
        *either("gen_ai.response. openai.response. gen_ai.openai.response. gen_ai.usage.", "service_tier"),
        *either("gen_ai.request. openai.request. gen_ai.openai.request.", "service_tier speed"),
    ),
    cost_usd=prefixed("gen_ai.usage.", "cost cost_usd total_cost"),
    finish=(
        *prefixed("gen_ai.response.", "finish_reasons finish_reason stop_reason"),
        "anthropic.message.stop_reason",
        "gen_ai.choice/finish_reason",
        DETAILS + "gen_ai.response.finish_reasons",
    ),
    max_tokens=prefixed("gen_ai.request.", "max_tokens max_output_tokens max_completion_tokens"),
    first_token_seconds=prefixed("gen_ai.", "response.time_to_first_chunk latency.time_to_first_token"),
    prompt=(
        "gen_ai.input.messages",
        "gen_ai.prompt",
        "gen_ai.content.prompt/gen_ai.prompt",
        DETAILS + "gen_ai.input.messages",
    ),
    instructions=("gen_ai.system_instructions", DETAILS + "gen_ai.system_instructions"),
    response=(
        "gen_ai.output.messages",
        DETAILS + "gen_ai.output.messages",
        "gen_ai.completion",
        "gen_ai.content.completion/gen_ai.completion",
    ),
    tool="gen_ai.tool.name",
    tool_call_id="gen_ai.tool.call.id",
    arguments=(
        *prefixed("gen_ai.tool.", "call.arguments arguments args input"),
        "gen_ai.retrieval.query.text",
        "gen_ai.tool.message/content",
    ),
    result=(
        *prefixed("gen_ai.tool.", "call.result result output"),
        *prefixed("gen_ai.", "output retrieval.documents choice/message"),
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
    markers=("gen_ai.operation.name", "gen_ai.request.model"),
)

OPENINFERENCE = Dialect(
    name="openinference",
    names={"handoff to *": "handoff"},
    kinds={
        "openinference.span.kind": kinds(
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
    cache_write_1h_tokens="llm.token_count.prompt_details.cache_write_1h",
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
    scopes=("*openinference*",),
    markers=("openinference.span.kind",),
    unwrap=(wrappers.langchain, wrappers.python_call, wrappers.content_blocks, wrappers.openai_agents),
    ignores=("tool.parameters",),  # the tool's schema
)

OPENLLMETRY = Dialect(
    name="openllmetry",
    kinds={
        "llm.request.type": kinds(model="chat completion acompletion", embedding="embedding aembedding"),
        "traceloop.span.kind": kinds(workflow="workflow", step="task", agent="agent", tool="tool", handoff="handoff"),
    },
    reasoning_tokens="llm.usage.reasoning_tokens",
    total_tokens="llm.usage.total_tokens",
    finish=("gen_ai.completion.0.finish_reason", "llm.response.finish_reason", "llm.response.stop_reason"),
    arguments=("traceloop.entity.input", "gen_ai.handoff.to_agent"),
    result="traceloop.entity.output",
    actor=("traceloop.association.properties.lc_agent_name", "gen_ai.handoff.from_agent"),
    workflow="traceloop.workflow.name",
    dimensions={
        "session": prefixed("traceloop.association.properties.", "session_id thread_id conversation_id"),
        "user": "traceloop.association.properties.user_id",
        "tenant": prefixed("traceloop.association.properties.", "tenant_id customer_id"),
        "prompt_version": "traceloop.prompt.version",
    },
    scopes=("opentelemetry.instrumentation.langchain", "@traceloop/*"),
    markers=("traceloop.span.kind", "traceloop.workflow.name", "llm.request.type"),
    unwrap=(wrappers.langchain, wrappers.python_call, wrappers.content_blocks, wrappers.openai_agents),
)

LANGFUSE = Dialect(
    name="langfuse",
    kinds={
        "langfuse.observation.type": kinds(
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
    markers=("langfuse.observation.type",),
    unwrap=(wrappers.langchain, wrappers.python_call),
)


HAND_WRITTEN = Dialect(
    name="hand_written",
    kinds={"span.type": kinds(model="llm", tool="tool", agent="agent")},
    model=either("llm. llm.response. llm.request.", "model model_name"),
    input_tokens=(*either("llm. llm.usage. usage.", "input_tokens prompt_tokens"), "llm.tokens.input"),
    output_tokens=(*either("llm. llm.usage. usage.", "output_tokens completion_tokens"), "llm.tokens.output"),
    cached_input_tokens=(
        *either("llm. llm.usage. usage.", "cache_read_tokens cache_read_input_tokens cached_tokens"),
        "llm.kv_cache.hit_tokens",
    ),
    cache_write_tokens=either(
        "llm. llm.usage. usage.", "cache_write_tokens cache_creation_tokens cache_creation_input_tokens"
    ),
    total_tokens=either("llm. usage.", "total_tokens"),
    cost_usd=(*either("llm. llm.usage. tool.", "cost_usd"), "llm.cost", "cost.usd"),
    finish=either("llm.", "finish_reason stop_reason"),
    max_tokens=either("llm. llm.request.", "max_tokens"),
    first_token_ms=prefixed("llm.", "ttft_ms time_to_first_token_ms"),
    prompt=either("llm.", "input"),
    response=either("llm.", "output"),
    tool="tool_name",
    tool_call_id=("tool.call_id", "tool.call.id", "tool_call_id"),
    arguments=(*prefixed("tool.", "arguments args input parameters params"), "gen_ai.input.messages", "input"),
    result=(*prefixed("tool.", "result output response"), "gen_ai.output.messages", "output"),
    result_count=either("tool. app.tool. gen_ai.tool. retrieval.", "result_count result.count results_count"),
    status=(*prefixed("tool.", "status execution_status success"), "success"),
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
)
