// A Vercel AI SDK agent that spanwatch can stop. Each argument is a question, and --stream streams the answers.
// It reads OPENAI_API_KEY, and SPANWATCH_URL, SPANWATCH_TOKEN and TENANT if they are set.

import { parseArgs } from "node:util";
import { openai } from "@ai-sdk/openai";
import { OpenTelemetry } from "@ai-sdk/otel";
import * as ai from "ai";
import { connect, RunKilled } from "spanwatch-js";
import { guard, hints } from "spanwatch-js/ai";
import { z } from "zod";

const watch = connect({ service: "shop-agent" });
ai.registerTelemetry(new OpenTelemetry());
const generateText = guard(ai.generateText);
const streamText = guard(ai.streamText);

const agent = {
  model: ai.wrapLanguageModel({ model: openai.chat("gpt-4o-mini"), middleware: hints }),
  stopWhen: ai.stepCountIs(100),
  tools: {
    search_orders: ai.tool({
      description: "Search the orders.",
      inputSchema: z.object({ query: z.string() }),
      execute: async ({ query }) => [{ order: 1042, item: query, paid: true }],
    }),
  },
};

async function generated(prompt: string): Promise<string> {
  const result = await watch.run("answer", { tenant: process.env.TENANT }, () => generateText({ ...agent, prompt }));
  return result.text;
}

async function streamed(prompt: string): Promise<string> {
  // The stream is read after the function has returned, as in a web handler. The run lasts until the stream ends.
  const result = await watch.run("answer", { tenant: process.env.TENANT }, () => streamText({ ...agent, prompt }));
  let answer = "";
  for await (const text of result.textStream) answer += text;
  return answer;
}

function explain(error: unknown): string {
  if (error instanceof RunKilled) return `Stopped by ${error.detector}: ${error.reason}`;
  throw error;
}

const { values, positionals } = parseArgs({ options: { stream: { type: "boolean" } }, allowPositionals: true });
const answer = values.stream ? streamed : generated;
for (const line of await Promise.all(positionals.map((prompt) => answer(prompt).catch(explain)))) console.log(line);
