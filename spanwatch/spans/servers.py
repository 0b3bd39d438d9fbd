"""Which server a model call went to. A client library names its own maker as the provider, wherever it points."""

import re
from urllib.parse import urlsplit

from spanwatch.protocol.step import SELF_HOSTED
from spanwatch.spans.patterns import has_open_weights

_SELF_HOSTED_PORTS = ("11434", "1234")  # the defaults of Ollama and LM Studio
_SELF_HOSTED_NAMES = re.compile(r"ollama|vllm|sglang|lm-?studio|llama-?cpp").search
_PUBLIC_NAME = re.compile(r"([a-z0-9-]+\.)+(?!(local|localhost|internal|lan|svc)$)[a-z]+").fullmatch


def server_of(address: str, port: str, model: str) -> str:
    """A public host's name, SELF_HOSTED, or "". A private address may be a gateway to any provider.

    >>> server_of("https://api.groq.com/openai/v1", "", "llama-3.1-8b-instant"), server_of("10.0.0.7", "4000", "gpt-4o")
    ('api.groq.com', '')
    """
    try:
        url = urlsplit(address if "//" in address else f"//{address}")
        host, port = url.hostname or "", str(url.port or port)
    except ValueError:  # such as a bare IPv6 address
        host = ""
    if address == SELF_HOSTED or port in _SELF_HOSTED_PORTS or _SELF_HOSTED_NAMES(host):
        return SELF_HOSTED
    if _PUBLIC_NAME(host):
        return host
    return SELF_HOSTED if address and has_open_weights(model) else ""
