"""How each framework writes its spans. To add one, add a table and a capture to the tests.

Real spans mix dialects, so the names of all tables apply to every span, earlier tables first. Only a dialect's
oddities wait until a span shows one of its scopes or markers.
"""

from spanwatch.spans.dialects.conventions import GEN_AI, HAND_WRITTEN, LANGFUSE, OPENINFERENCE, OPENLLMETRY
from spanwatch.spans.dialects.frameworks import (
    AGENT_FRAMEWORK,
    CLAUDE_CODE,
    GEMINI_CLI,
    GOOGLE_ADK,
    LITELLM,
    LLAMA_INDEX,
    MCP,
    OPENCLAW,
    PIPECAT,
    PYDANTIC_AI,
    SPRING_AI,
    SPRING_BOOT,
    STRANDS,
    VERCEL_AI,
)

# A span belongs to the first of these whose scope or marker it has.
RECOGNISED = (
    *(CLAUDE_CODE, MCP, SPRING_AI, STRANDS, GOOGLE_ADK, AGENT_FRAMEWORK, PYDANTIC_AI, VERCEL_AI, LITELLM),
    *(OPENINFERENCE, OPENLLMETRY, LANGFUSE, GEMINI_CLI, LLAMA_INDEX, OPENCLAW, PIPECAT, SPRING_BOOT, GEN_AI),
)
# Names are tried in this order. Spring AI's kinds come first because it sets the standard attribute on wrappers too.
TABLES = (SPRING_AI, GEN_AI, *(dialect for dialect in RECOGNISED if dialect not in (SPRING_AI, GEN_AI)), HAND_WRITTEN)
