"""An agent with no tool spans, whose instrumentor sends its messages as logs. It prints its trace id.

Usage: sends_logs.py CLIENT PROTOCOL MODEL_URL QUESTION RESULT
"""

import importlib
import json
import sys

from opentelemetry import _logs, trace
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

client, protocol, model_url, question, result = sys.argv[1:]
exporters = f"opentelemetry.exporter.otlp.proto.{protocol}"
spans, logs = TracerProvider(), LoggerProvider()
spans.add_span_processor(BatchSpanProcessor(importlib.import_module(f"{exporters}.trace_exporter").OTLPSpanExporter()))
log_exporter = importlib.import_module(f"{exporters}._log_exporter").OTLPLogExporter()
# Small batches, so that prompts are split between requests.
logs.add_log_record_processor(BatchLogRecordProcessor(log_exporter, max_export_batch_size=5))
trace.set_tracer_provider(spans)
_logs.set_logger_provider(logs)


def with_openai():
    from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()
    ask_openai()


def with_openllmetry():
    from opentelemetry.instrumentation.openai import OpenAIInstrumentor

    OpenAIInstrumentor(use_legacy_attributes=False).instrument(logger_provider=logs)
    ask_openai()


def ask_openai():
    from openai import OpenAI

    chat = OpenAI(base_url=f"{model_url}/v1", api_key="none").chat.completions
    messages = [{"role": "user", "content": question}]
    while (reply := chat.create(model="gpt-4o-mini", messages=messages).choices[0].message).tool_calls:
        messages.append(reply.model_dump(exclude_none=True))
        messages += [{"role": "tool", "tool_call_id": call.id, "content": result} for call in reply.tool_calls]


def with_bedrock():
    import boto3
    from opentelemetry.instrumentation.botocore import BotocoreInstrumentor

    BotocoreInstrumentor().instrument()
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    bedrock = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=model_url, **keys)
    messages = [{"role": "user", "content": [{"text": question}]}]
    while (response := bedrock.converse(modelId="amazon.nova-lite-v1:0", messages=messages))[
        "stopReason"
    ] == "tool_use":
        messages.append(reply := response["output"]["message"])
        returned = {"toolUseId": reply["content"][0]["toolUse"]["toolUseId"], "content": [{"text": result}]}
        messages.append({"role": "user", "content": [{"toolResult": returned}]})


with trace.get_tracer("shop").start_as_current_span(
    "shop", attributes={"gen_ai.operation.name": "invoke_agent"}
) as root:
    {"openai": with_openai, "openllmetry": with_openllmetry, "bedrock": with_bedrock}[client]()
logs.shutdown()
spans.shutdown()
print(json.dumps(f"{root.get_span_context().trace_id:032x}"))
