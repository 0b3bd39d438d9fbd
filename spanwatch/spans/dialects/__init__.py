"""How each framework writes its spans. To add one, add a table and a capture to the tests.

Real spans mix dialects, so the names of all tables apply to every span, earlier tables first. Only a dialect's
oddities wait until a span shows one of its scopes or markers.
"""

from spanwatch.spans.dialects import frameworks as f
from spanwatch.spans.dialects.conventions import GEN_AI, HAND_WRITTEN, LANGFUSE, OPENINFERENCE, OPENLLMETRY

# A span belongs to the first of these whose scope or marker it has.
RECOGNISED = (
    *(f.CLAUDE_CODE, f.MCP, f.SPRING_AI, f.STRANDS, f.GOOGLE_ADK, f.AGENT_FRAMEWORK, f.PYDANTIC_AI, f.VERCEL_AI),
    *(f.LITELLM, OPENINFERENCE, OPENLLMETRY, LANGFUSE),
    *(f.GEMINI_CLI, f.LLAMA_INDEX, f.OPENCLAW, f.PIPECAT, f.SPRING_BOOT, GEN_AI),
)
# Names are tried in this order. Spring AI's kinds come first because it sets the standard attribute on wrappers too.
_FIRST = (f.SPRING_AI, GEN_AI)
TABLES = (*_FIRST, *(dialect for dialect in RECOGNISED if dialect not in _FIRST), HAND_WRITTEN)
