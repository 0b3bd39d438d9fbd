"""Which attributes hold which facts. Each built-in dialect has a Mapping, and so do the user's settings."""

from dataclasses import dataclass, field

from spanwatch.protocol.step import Kind

# Attribute names, best first. "EVENT/ATTRIBUTE" names an attribute of one of the span's events.
Keys = str | tuple[str, ...]


@dataclass(frozen=True)
class Mapping:
    """Attribute names for each fact, under `[mapping]` in the settings. They are tried before the built-in ones."""

    __pydantic_config__ = {"extra": "forbid"}

    names: dict[str, Kind] = field(default_factory=dict)  # span name, with * for any text -> kind
    kinds: dict[str, dict[str, Kind]] = field(default_factory=dict)  # attribute -> its value -> kind

    model: Keys = ()  # the model's name
    provider: Keys = ()  # who serves the model
    server: Keys = ()  # the host or URL that a model call went to
    server_port: Keys = ()  # that server's port
    response_id: Keys = ()  # the id of a model's reply
    input_tokens: Keys = ()  # the tokens that a model read
    output_tokens: Keys = ()  # the tokens that it wrote
    cached_input_tokens: Keys = ()  # those read from the provider's cache
    cache_write_tokens: Keys = ()  # those written to that cache
    cache_write_1h_tokens: Keys = ()  # those of them that are kept for an hour
    cache_ttl: Keys = ()  # "1h" if all of them are
    reasoning_tokens: Keys = ()  # those spent on thinking
    total_tokens: Keys = ()  # shows whether cache and reasoning tokens are inside the other counts
    input_audio_tokens: Keys = ()  # audio among the input
    cached_audio_tokens: Keys = ()  # audio among the cached input
    output_audio_tokens: Keys = ()  # audio among the output
    input_image_tokens: Keys = ()  # images among the input
    cached_image_tokens: Keys = ()  # images among the cached input
    output_image_tokens: Keys = ()  # images among the output
    web_searches: Keys = ()  # that the provider made, and charges for
    service_tier: Keys = ()  # such as "priority" or "batch"
    usage: Keys = ()  # all counts in one JSON object
    cost_usd: Keys = ()  # the cost that the span states
    finish: Keys = ()  # the finish reason
    max_tokens: Keys = ()  # the request's limit on output
    first_token_seconds: Keys = ()  # the wait for the first token
    first_token_ms: Keys = ()  # the same, in milliseconds
    prompt: Keys = ()  # the messages, a whole request that holds them, or plain text
    instructions: Keys = ()  # the system prompt, where it stands apart from the messages
    request: Keys = ()  # JSON parameters, searched for a token limit that no attribute gives
    response: Keys = ()  # the output; also searched for a finish reason and cache tokens that no attribute gives
    response_text: Keys = ()  # the output's text, where that has an attribute of its own
    response_calls: Keys = ()  # the output's tool calls, likewise

    tool: Keys = ()  # the tool's name
    tool_call_id: Keys = ()  # the id that the model gave the call
    arguments: Keys = ()  # what the tool was given
    result: Keys = ()  # what it returned
    result_count: Keys = ()  # how many items it found
    final_tools: Keys = ()  # not attributes: the tools that only hand over the agent's answer

    status: Keys = ()  # a word such as "error" or "cancelled", or false for a failure
    error_type: Keys = ()  # the class or code of a failure
    error_message: Keys = ()  # the text of a failure
    actor: Keys = ()  # the name of the agent or sub-agent
    workflow: Keys = ()  # the workflow's name

    dimensions: dict[str, Keys] = field(default_factory=dict)  # read on spans and on their resource
    scores: dict[str, Keys] = field(default_factory=dict)  # evaluations, by the name that each score is to have


def listed(keys: Keys) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else tuple(keys)
