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

    model: Keys = ()
    provider: Keys = ()
    server: Keys = ()  # the host or URL that a model call went to
    server_port: Keys = ()
    response_id: Keys = ()
    input_tokens: Keys = ()
    output_tokens: Keys = ()
    cached_input_tokens: Keys = ()
    cache_write_tokens: Keys = ()
    cache_write_1h_tokens: Keys = ()  # those of them that are kept for an hour
    cache_ttl: Keys = ()  # "1h" if all of them are
    reasoning_tokens: Keys = ()
    total_tokens: Keys = ()  # shows whether cache and reasoning tokens are inside the other counts
    input_audio_tokens: Keys = ()
    cached_audio_tokens: Keys = ()
    output_audio_tokens: Keys = ()
    input_image_tokens: Keys = ()
    cached_image_tokens: Keys = ()
    output_image_tokens: Keys = ()
    web_searches: Keys = ()  # that the provider made, and charges for
    service_tier: Keys = ()
    usage: Keys = ()  # all counts in one JSON object
    cost_usd: Keys = ()
    finish: Keys = ()
    max_tokens: Keys = ()
    first_token_seconds: Keys = ()
    first_token_ms: Keys = ()
    prompt: Keys = ()  # the messages, a whole request that holds them, or plain text
    instructions: Keys = ()  # the system prompt, where it stands apart from the messages
    request: Keys = ()  # JSON parameters, searched for a token limit that no attribute gives
    response: Keys = ()  # the output; also searched for a finish reason and cache tokens that no attribute gives
    response_text: Keys = ()  # the output's text and its tool calls, where each has an attribute of its own
    response_calls: Keys = ()

    tool: Keys = ()
    tool_call_id: Keys = ()
    arguments: Keys = ()
    result: Keys = ()
    result_count: Keys = ()
    final_tools: Keys = ()  # not attributes: the tools that only hand over the agent's answer

    status: Keys = ()  # a word such as "error" or "cancelled", or false for a failure
    error_type: Keys = ()
    error_message: Keys = ()
    actor: Keys = ()  # the name of the agent or sub-agent
    workflow: Keys = ()

    dimensions: dict[str, Keys] = field(default_factory=dict)  # read on spans and on their resource
    scores: dict[str, Keys] = field(default_factory=dict)


def listed(keys: Keys) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else tuple(keys)
