/** One agent's connection to spanwatch: it passes spans on, and hands each signal to its run. */

import { ProtobufTraceSerializer } from "@opentelemetry/otlp-transformer";
import type { ReadableSpan } from "@opentelemetry/sdk-trace-node";
import { Listener } from "./listener.js";
import type { Run } from "./run.js";
import { type Destination, Sender } from "./sender.js";
import type { Server } from "./server.js";
import type { Signal } from "./signals.js";

const SPANS: Destination = {
  path: "/v1/traces",
  contentType: "application/x-protobuf",
  batchBytes: 512 << 10,
  asMessage: (request) => request,
};
const RECEIPTS: Destination = {
  path: "/v1/receipts",
  contentType: "application/json",
  batchBytes: 0,
  asMessage: (receipt) => `{"receipts":[${receipt}]}`,
};
/** How long a sub-agent waits to hear whether its run has been killed. */
const CONFIRM_MS = 100;
const EXIT_PATIENCE_MS = 3_000;
/** The server's own limits. An older server states no time to live. */
const MOST_KILLS = 200_000;
const SIGNAL_SECONDS = 3_600;

/** The promise's value, or `late` after that many milliseconds. Until then it keeps the process alive. */
export async function within<T>(milliseconds: number, promise: Promise<T>, late: T): Promise<T> {
  let timer: NodeJS.Timeout | undefined;
  try {
    return await Promise.race([
      promise,
      new Promise<T>((resolve) => (timer = setTimeout(resolve, milliseconds, late))),
    ]);
  } finally {
    clearTimeout(timer);
  }
}

/** The application's provider may be of OpenTelemetry 1.x, whose spans have other names for these two. */
export function asVersion2(span: ReadableSpan): ReadableSpan {
  if (span.instrumentationScope) return span;
  const { instrumentationLibrary, parentSpanId } = span as { instrumentationLibrary?: object; parentSpanId?: string };
  return Object.create(span, {
    instrumentationScope: { value: instrumentationLibrary },
    parentSpanContext: { value: parentSpanId ? { ...span.spanContext(), spanId: parentSpanId } : undefined },
  });
}

export class Link {
  readonly service: string;
  readonly listener: Listener;
  readonly spans: Sender;
  readonly #receipts: Sender;
  readonly #servers: Server[];
  /** Weak, because a stream that nobody reads to its end never ends its run. */
  readonly #runs = new Map<string, Set<WeakRef<Run>>>();
  readonly #collected = new FinalizationRegistry<() => void>((forget) => forget());
  /** Kills that may concern a sub-agent which has yet to start here, by run or else by trace. */
  readonly #kills = new Map<string, { kill: Signal; until: number }>();
  #flushedForExit = false;

  constructor(service: string, spans: Server, signals: Server) {
    this.service = service;
    this.#servers = [spans, signals];
    this.spans = new Sender(spans, SPANS, () => (spans === signals ? this.listener.stream : undefined));
    this.#receipts = new Sender(signals, RECEIPTS, () => this.listener.stream);
    this.listener = new Listener(signals, service, (signal) => this.#hear(signal));
    process.on("beforeExit", this.#beforeExit);
  }

  /** Nothing of ours keeps the process alive, so what is unsent gets one last try. */
  readonly #beforeExit = (): void => {
    if (this.#flushedForExit || !(this.spans.busy || this.#receipts.busy)) return;
    this.#flushedForExit = true;
    void this.flush(EXIT_PATIENCE_MS);
  };

  send(span: ReadableSpan): void {
    this.#flushedForExit = false;
    try {
      this.spans.add(ProtobufTraceSerializer.serializeRequest([asVersion2(span)]) ?? new Uint8Array());
    } catch (error) {
      this.spans.drop(1, `a span cannot be encoded: ${error}`);
    }
  }

  acknowledge({ id, trace_id, action }: Signal): void {
    const status = action === "steer" ? "steered" : "stopped";
    this.#receipts.add(Buffer.from(JSON.stringify({ signal_id: id, trace_id, status })));
  }

  /** Waits a moment to hear whether a caller's run has been killed, since we have not held it until now. */
  async askAbout(traceId: string, runId: string): Promise<void> {
    const release = this.listener.hold([runId, traceId]);
    await within(CONFIRM_MS, this.listener.stream?.ask() ?? Promise.resolve(false), false);
    release();
  }

  /** Passes signals to this run, beginning with a kill that has come already. Returns the way to stop that. */
  join(run: Run): () => void {
    const { runId, traceId } = run;
    const forget = this.#enrol(new WeakRef(run), [runId, traceId]);
    this.#collected.register(run, forget, forget);
    for (const heard of [this.#kills.get(runId), this.#kills.get(traceId)]) {
      if (heard && performance.now() < heard.until) run.hear(heard.kill);
    }
    return () => {
      this.#collected.unregister(forget);
      forget();
    };
  }

  /** A method of its own, so that the function which it returns cannot hold on to the run. */
  #enrol(run: WeakRef<Run>, keys: string[]): () => void {
    for (const key of keys) this.#runs.set(key, (this.#runs.get(key) ?? new Set()).add(run));
    const release = this.listener.hold(keys);
    return () => {
      release();
      for (const key of keys) {
        this.#runs.get(key)?.delete(run);
        if (!this.#runs.get(key)?.size) this.#runs.delete(key);
      }
    };
  }

  #hear(signal: Signal): void {
    const key = signal.run_id || signal.trace_id;
    if (signal.action === "kill") {
      this.#kills.delete(key);
      this.#kills.set(key, { kill: signal, until: performance.now() + 1000 * (signal.ttl ?? SIGNAL_SECONDS) });
      for (const [oldest, { until }] of this.#kills) {
        if (this.#kills.size <= MOST_KILLS && performance.now() < until) break;
        this.#kills.delete(oldest);
      }
    }
    for (const run of [...(this.#runs.get(key) ?? [])]) run.deref()?.hear(signal);
  }

  async flush(milliseconds: number): Promise<boolean> {
    const sent = await within(milliseconds, Promise.all([this.spans.flush(), this.#receipts.flush()]), [false, false]);
    return sent.every(Boolean);
  }

  async close(): Promise<void> {
    process.off("beforeExit", this.#beforeExit);
    await this.flush(EXIT_PATIENCE_MS);
    for (const part of [this.listener, this.spans, this.#receipts, ...this.#servers]) part.close();
  }
}
