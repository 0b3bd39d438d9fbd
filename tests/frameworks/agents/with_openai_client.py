import json

from openai import AsyncOpenAI
from opentelemetry import trace

from spanwatch.agent import hints

tracer = trace.get_tracer("shop")
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "search_orders", "parameters": QUERY}}]


async def answer(prompt, search_orders):
    client = AsyncOpenAI()
    messages = [{"role": "user", "content": prompt}]
    while True:
        reply = await client.chat.completions.create(model="gpt-4o-mini", messages=hints.add(messages), tools=TOOLS)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": call.function.name,
                "gen_ai.tool.call.arguments": call.function.arguments,
            }
            try:
                with tracer.start_as_current_span(f"execute_tool {call.function.name}", attributes=attributes) as span:
                    result = await search_orders(**json.loads(call.function.arguments))
                    span.set_attribute("gen_ai.tool.call.result", result)
            except Exception as error:
                result = f"The tool failed: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
