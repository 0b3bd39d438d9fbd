/** The real Vercel AI SDK, on a model that says a few words and then goes quiet. */

import assert from "node:assert/strict";
import { AsyncResource } from "node:async_hooks";
import { text as readText } from "node:stream/consumers";
import { test, type TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { createOpenAI } from "@ai-sdk/openai";
import { OpenTelemetry } from "@ai-sdk/otel";
import * as ai from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { currentRun, type Run, RunKilled } from "spanwatch-js";
import { guard, reportKill } from "spanwatch-js/ai";
import { connected, listen, until, warnings } from "./stand-in.js";

ai.registerTelemetry(new OpenTelemetry());
const streamText = guard(ai.streamText);
const MESSAGE = "This request was stopped before it could finish.";

type Result = ReturnType<typeof ai.streamText>;

/** It finishes its answer only if the prompt is "healthy". */
async function scriptedModel(t: TestContext) {
  const calls = { started: 0, closed: 0 };
  const baseURL = await listen(t, async (request, response) => {
    const body = await readText(request);
    calls.started++;
    response.on("close", () => calls.closed++);
    if (!JSON.parse(body).stream) return;
    const send = (choice: object) =>
      response.write(`data: ${JSON.stringify({ choices: [{ index: 0, ...choice }] })}\n\n`);
    response.writeHead(200, { "Content-Type": "text/event-stream" });
    send({ delta: { content: "The kettle " } });
    if (body.includes("healthy")) {
      send({ delta: { content: "ships." }, finish_reason: "stop" });
      response.end("data: [DONE]\n\n");
    }
  });
  return { calls, model: createOpenAI({ baseURL, apiKey: "none" }).chat("gpt-4o-mini") };
}

/** Starts a stream that outlives its run's function, and gives it to `read`. The run is killed in mid-answer. */
async function killedWhile<T>(
  t: TestContext,
  read: (result: Result) => PromiseLike<T>,
  start = streamText,
): Promise<T> {
  const [{ server, watch }, { calls, model }] = await Promise.all([connected(t), scriptedModel(t)]);
  const { run, result } = await watch.run("chat", async (run) => ({
    run,
    result: await start({ model, prompt: "hello" }),
  }));
  const reading = Promise.resolve(read(result as Result));
  reading.catch(() => {});
  await until(() => calls.started);
  await sleep(20);
  await server.kill(run);
  await until(() => calls.closed && server.receipts.length && server.spans.includes("spanwatch.kill.reason"));
  assert.equal(calls.started, 1);
  return reading;
}

async function drain(stream: AsyncIterable<unknown>): Promise<void> {
  for await (const _ of stream);
}

const throwing: Record<string, (result: Result) => PromiseLike<unknown>> = {
  textStream: (result) => drain(result.textStream),
  stream: (result) => drain(result.stream),
  fullStream: (result) => drain(result.fullStream),
  partialOutputStream: (result) => drain(result.partialOutputStream),
  text: (result) => result.text,
  steps: (result) => result.steps,
  usage: (result) => result.usage,
  consumeStream: (result) => new Promise((_, onError) => result.consumeStream({ onError })),
  toTextStreamResponse: (result) => result.toTextStreamResponse().text(),
  "toTextStream()": (result) => drain(ai.toTextStream({ stream: result.stream })),
  "toUIMessageStream()": (result) => drain(ai.toUIMessageStream({ stream: result.stream })),
};
for (const [way, read] of Object.entries(throwing)) {
  test(`${way} throws RunKilled`, (t) => assert.rejects(killedWhile(t, read), RunKilled));
}

const toBrowser: Record<string, (result: Result, t: TestContext) => Promise<Response> | Response> = {
  toUIMessageStreamResponse: (result) => result.toUIMessageStreamResponse(),
  pipeUIMessageStreamToResponse: async (result, t) =>
    fetch(await listen(t, (_, response) => void result.pipeUIMessageStreamToResponse(response))),
  "reportKill()": (result) =>
    ai.createUIMessageStreamResponse({ stream: reportKill(ai.toUIMessageStream({ stream: result.stream })) }),
};
for (const [way, respond] of Object.entries(toBrowser)) {
  test(`${way} ends with an error chunk for the customer`, async (t) => {
    const events = await killedWhile(t, async (result) => (await respond(result, t)).text());
    assert.ok(events.endsWith(`data: {"type":"error","errorText":"${MESSAGE}"}\n\ndata: [DONE]\n\n`), events);
    assert.doesNotMatch(events, /search repeats/);
  });
}

test("pipeTextStreamToResponse cuts the response, and the server lives", async (t) => {
  const read = async (result: Result) =>
    (await fetch(await listen(t, (_, response) => void result.pipeTextStreamToResponse(response)))).text();
  await assert.rejects(killedWhile(t, read), TypeError);
});

test("a reader that comes after the kill learns of it too", async (t) => {
  const { result } = await killedWhile(t, async (result) => ({ result }));
  await assert.rejects(drain(result.textStream), RunKilled);
});

test("an agent's stream is guarded in the same way", async (t) => {
  const start = ({ model }: { model: ai.LanguageModel }) => {
    const agent = new ai.ToolLoopAgent({ model });
    return guard(agent.stream.bind(agent))({ prompt: "hello" });
  };
  await assert.rejects(
    killedWhile(t, (result) => drain(result.textStream), start as never),
    RunKilled,
  );
});

test("the user's own transform and abort signal still work", async (t) => {
  const [{ server, watch }, { model }] = await Promise.all([connected(t), scriptedModel(t)]);
  const user = new AbortController();
  const experimental_transform = () =>
    new TransformStream({
      transform: (part, out) =>
        out.enqueue(part.type === "text-delta" ? { ...part, text: part.text.toUpperCase() } : part),
    });
  const options = { model, prompt: "hello", abortSignal: user.signal, experimental_transform };
  let answer = "";
  for await (const text of (await watch.run("chat", () => streamText(options))).textStream) {
    answer += text;
    user.abort();
  }
  assert.equal(answer, "THE KETTLE ");
  await until(() => server.spans.includes("invoke_workflow"));
  assert.doesNotMatch(server.spans, /spanwatch\.killed/);
});

test("a client that hangs up ends the run, although nobody reads the stream", async (t) => {
  const [{ server, watch }, { calls, model }] = await Promise.all([connected(t), scriptedModel(t)]);
  const client = new AbortController();
  await watch.run("chat", () => streamText({ model, prompt: "hello", abortSignal: client.signal }));
  await until(() => calls.started);
  await sleep(20);
  client.abort();
  await until(() => server.spans.includes("invoke_workflow"));
});

test("generateText is aborted in flight, and no call starts after a kill", async (t) => {
  const [{ server, watch }, { calls, model }] = await Promise.all([connected(t), scriptedModel(t)]);
  const errors: unknown[] = [];
  const killed = watch.run("chat", async (run) => {
    void until(() => calls.started).then(() => server.kill(run));
    for (const call of [guard(ai.generateText), guard(ai.generateText), streamText]) {
      await (async () => call({ model, prompt: "hello" }))().catch((error) => errors.push(error.name));
    }
  });
  await assert.rejects(killed, RunKilled);
  assert.deepEqual([errors, calls.started], [["RunKilled", "RunKilled", "RunKilled"], 1]);
});

test("without guard, a stream that is read inside the run still rejects it", async (t) => {
  const [{ server, watch }, { model }] = await Promise.all([connected(t), scriptedModel(t)]);
  const killed = watch.run("chat", async (run) => {
    for await (const _ of ai.streamText({ model, prompt: "hello", abortSignal: run.signal }).textStream)
      server.signal(run);
  });
  await assert.rejects(killed, RunKilled);
});

test("a healthy stream ends its run at its own end, and one without guard draws a warning", async (t) => {
  const [{ server, watch }, { model }] = await Promise.all([connected(t), scriptedModel(t)]);
  const said = warnings(t);
  const result = await watch.run("chat", () => streamText({ model, prompt: "healthy" }));
  await watch.flush();
  assert.doesNotMatch(server.spans, /invoke_workflow/);
  assert.equal(await result.text, "The kettle ships.");
  await until(() => server.spans.includes("invoke_workflow"));
  assert.equal(await streamText({ model, prompt: "healthy, and outside any run" }).text, "The kettle ships.");
  assert.deepEqual(said(), []);
  await (
    await watch.run("chat", () => ai.streamText({ model, prompt: "healthy" }))
  ).text;
  assert.match(said().join(), /after its run has ended/);
});

test("a stream that nobody reads does not keep its run in memory", async (t) => {
  const { watch } = await connected(t);
  setFlagsFromString("--expose-gc");
  const collect = runInNewContext("gc");
  const words = Array.from({ length: 100 }, () => ({ type: "text-delta" as const, id: "1", delta: "kettle " }));
  const chunks = [{ type: "text-start" as const, id: "1" }, ...words];
  const model = () => new MockLanguageModelV4({ doStream: { stream: ai.simulateReadableStream({ chunks }) } });
  const options = { prompt: "hello", telemetry: { isEnabled: false } }; // the SDK's own would keep the call for ever
  const run = await watch.run("chat", (run) => (streamText({ ...options, model: model() }), new WeakRef(run)));
  await until(() => (collect(), !run.deref()));
});

const uiMessages = [{ id: "1", role: "user", parts: [{ type: "text", text: "hello" }] }];
const agentHelpers: Record<string, (agent: ai.ToolLoopAgent, t: TestContext) => Promise<Response>> = {
  createAgentUIStreamResponse: (agent) => guard(ai.createAgentUIStreamResponse)({ agent, uiMessages }),
  createAgentUIStream: async (agent) =>
    ai.createUIMessageStreamResponse({ stream: await guard(ai.createAgentUIStream)({ agent, uiMessages }) }),
  async pipeAgentUIStreamToResponse(agent, t) {
    const pipe = AsyncResource.bind(guard(ai.pipeAgentUIStreamToResponse));
    return fetch(await listen(t, (_, response) => void pipe({ agent, uiMessages, response })));
  },
};
for (const [way, respond] of Object.entries(agentHelpers)) {
  test(`${way} keeps its run open, and ends with an error chunk after a kill`, async (t) => {
    const start = ({ model }: { model: ai.LanguageModel }) => respond(new ai.ToolLoopAgent({ model }), t);
    const events = await killedWhile(t, (response) => (response as unknown as Response).text(), start as never);
    assert.ok(events.endsWith(`data: {"type":"error","errorText":"${MESSAGE}"}\n\ndata: [DONE]\n\n`), events);
  });
}

test("without guard, a response of events still keeps its run open until its end", async (t) => {
  const [{ server, watch }, { model }] = await Promise.all([connected(t), scriptedModel(t)]);
  const start = () => {
    const agent = new ai.ToolLoopAgent({ model });
    return ai.createAgentUIStreamResponse({ agent, uiMessages, abortSignal: currentRun()?.signal });
  };
  let run: Run | undefined;
  const events = (await watch.run("chat", (ours) => ((run = ours), start()))).text();
  await server.kill(run as Run);
  assert.match(await events, /"abort"/);

  const agent = new ai.ToolLoopAgent({ model, instructions: "healthy" });
  const healthy = await watch.run("healthy-run", () => ai.createAgentUIStreamResponse({ agent, uiMessages }));
  assert.match(await healthy.text(), /ships/);
  await until(() => server.spans.includes("healthy-run"));
});
