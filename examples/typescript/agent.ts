// A Vercel AI SDK agent that spanwatch can stop: npm install && npm start -- "Where is my kettle?"
// It reads OPENAI_API_KEY, and SPANWATCH_URL and SPANWATCH_TOKEN if they are set.

import { openai } from "@ai-sdk/openai";
import { OpenTelemetry } from "@ai-sdk/otel";
import { trace } from "@opentelemetry/api";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { resourceFromAttributes } from "@opentelemetry/resources";
import { BatchSpanProcessor, NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { generateText, registerTelemetry, stepCountIs, tool } from "ai";
import { z } from "zod";
import { RunKilled, watchTrace } from "./spanwatch.js";

const server = process.env.SPANWATCH_URL ?? "http://127.0.0.1:4318";
const token = process.env.SPANWATCH_TOKEN;

const exporter = new OTLPTraceExporter({
  url: `${server}/v1/traces`,
  headers: token ? { Authorization: `Bearer ${token}` } : {},
});
const provider = new NodeTracerProvider({
  resource: resourceFromAttributes({ "service.name": "shop-agent" }),
  // By default spans wait 5 s, which is several model calls.
  spanProcessors: [new BatchSpanProcessor(exporter, { scheduledDelayMillis: 5 })],
});
provider.register();
registerTelemetry(new OpenTelemetry());

const searchOrders = tool({
  description: "Search the orders.",
  inputSchema: z.object({ query: z.string() }),
  execute: async ({ query }) => `Order 1042 matches ${query}, and has been paid for.`,
});

async function answer(prompt: string): Promise<string> {
  return trace.getTracer("shop").startActiveSpan("answer", async (span) => {
    const watch = watchTrace(span.spanContext().traceId, { server, token });
    try {
      const result = await generateText({
        model: openai.chat("gpt-4o-mini"),
        prompt,
        tools: { search_orders: searchOrders },
        stopWhen: stepCountIs(100),
        abortSignal: watch.signal,
      });
      return result.text;
    } catch (error) {
      if (!(watch.signal.reason instanceof RunKilled)) throw error;
      span.setAttribute("spanwatch.killed", true);
      return `Stopped: ${watch.signal.reason.message}`;
    } finally {
      watch.close();
      span.end();
    }
  });
}

for (const text of await Promise.all(process.argv.slice(2).map(answer))) console.log(text);
await provider.shutdown().catch((error) => console.warn(`Some spans were not sent: ${error}`));
