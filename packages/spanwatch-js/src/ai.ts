/** For the Vercel AI SDK, which ends an aborted stream as if it were complete. This imports nothing from it. */

import type { ServerResponse } from "node:http";
import { currentRun, type Run } from "./run.js";
import { RunKilled } from "./signals.js";

/** Tells a hint from the words of a user. */
const HINT_PREFIX = "[spanwatch] ";

type Part = { type: string; error?: unknown };
type ErrorChunk = { type: "error"; errorText: string };

interface CallOptions {
  abortSignal?: AbortSignal;
  experimental_transform?: unknown;
  /** Only the helpers that answer a browser with an agent's stream take these. */
  uiMessages?: unknown;
  onError?: (error: unknown) => string;
}

interface StreamResult {
  toUIMessageStream(...options: unknown[]): ReadableStream<unknown>;
  pipeTextStreamToResponse(response: ServerResponse, ...options: unknown[]): Promise<void>;
}

/**
 * Wraps `generateText`, `streamText`, an agent's `generate` or `stream`, or a helper such as
 * `createAgentUIStreamResponse`, so that a kill of the current run aborts the call and its reader learns of it.
 * A stream keeps its run open until its end. Outside a run it changes nothing.
 */
export function guard<Call extends (options: any) => unknown>(call: Call): Call {
  function guarded(this: unknown, options: CallOptions): unknown {
    const run = currentRun();
    if (!run) return call.call(this, options);
    run.check();
    const release = run.hold(options.abortSignal); // after an abort, nobody may be left to read the stream
    const toBrowser = "uiMessages" in options;
    // A stream releases the run at its end, and anything else as soon as it has come.
    const handOver = (result: unknown) => {
      if (isStream(result)) tellClients(result, run);
      else if (!toBrowser) release();
      return result;
    };
    const fail = (error: unknown) => {
      release();
      throw error;
    };
    try {
      const result = call.call(this, {
        ...options,
        abortSignal: options.abortSignal ? AbortSignal.any([run.signal, options.abortSignal]) : run.signal,
        experimental_transform: [options.experimental_transform ?? [], () => onKill(run, release, toBrowser)].flat(),
        ...(toBrowser && { onError: (error: unknown) => describe(error, options) }),
      });
      return result instanceof Promise ? result.then(handOver, fail) : handOver(result);
    } catch (error) {
      return fail(error);
    }
  }
  return guarded as Call;
}

function describe(error: unknown, { onError }: CallOptions): string {
  return error instanceof RunKilled ? error.message : (onError?.(error) ?? "An error occurred.");
}

/** Middleware for `wrapLanguageModel`. It adds each hint of the current run to the end of one prompt. */
export const hints = {
  async transformParams<Params extends { prompt: unknown[] }>({ params }: { params: Params }): Promise<Params> {
    const hint = currentRun()?.hint();
    const advice = { role: "user", content: [{ type: "text", text: HINT_PREFIX + hint }] };
    return hint ? { ...params, prompt: [...params.prompt, advice] } : params;
  },
};

/** Ends a UI message stream whose run is killed with an `error` chunk, which `useChat` shows, and not with a throw. */
export function reportKill<Chunk>(stream: ReadableStream<Chunk>): ReadableStream<Chunk | ErrorChunk> {
  const reader = stream.getReader();
  return new ReadableStream<Chunk | ErrorChunk>({
    async pull(controller) {
      try {
        const { done, value } = await reader.read();
        if (done) controller.close();
        else controller.enqueue(value);
      } catch (error) {
        if (!(error instanceof RunKilled)) throw error;
        controller.enqueue({ type: "error", errorText: error.message });
        controller.close();
      }
    },
    cancel: (reason) => reader.cancel(reason),
  });
}

/** Every way of reading the result lies downstream of a transform. The SDK makes a new one for each retry. */
function onKill(run: Run, release: () => void, toBrowser: boolean): TransformStream<Part, Part> {
  let latest = "";
  const transformer = {
    transform(part: Part, controller: TransformStreamDefaultController<Part>) {
      latest = part.type;
      if (latest !== "abort" || !run.killed) controller.enqueue(part);
      else if (toBrowser) controller.enqueue({ type: "error", error: run.signal.reason });
      else run.check();
    },
    flush() {
      if (["finish", "abort", "error"].includes(latest)) release(); // else a retry follows
    },
    cancel: release,
  };
  return new TransformStream(transformer);
}

function isStream(result: unknown): result is StreamResult {
  return typeof result === "object" && result !== null && "toUIMessageStream" in result;
}

/** The result's methods that answer an HTTP client must tell that client, and must not bring down the server. */
function tellClients(result: StreamResult, run: Run): void {
  const toMessages = result.toUIMessageStream.bind(result);
  const pipeText = result.pipeTextStreamToResponse.bind(result);
  result.toUIMessageStream = (...options) => reportKill(toMessages(...options));
  result.pipeTextStreamToResponse = async (response, ...options) => {
    // Plain text has no way to carry an error, so the response must not look complete.
    const cut = () => response.destroy();
    if (run.killed) cut();
    run.signal.addEventListener("abort", cut);
    try {
      await pipeText(response, ...options);
    } catch (error) {
      if (!(error instanceof RunKilled)) throw error;
    } finally {
      run.signal.removeEventListener("abort", cut);
    }
  };
}
