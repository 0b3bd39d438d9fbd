/** `connect()`, and the `Watch` that it returns. */

import { setTimeout as sleep } from "node:timers/promises";
import type { SecureContextOptions } from "node:tls";
import { context, isSpanContextValid, propagation, type Span, SpanStatusCode, trace } from "@opentelemetry/api";
import type { ReadableSpan } from "@opentelemetry/sdk-trace-node";
import { Link, within } from "./link.js";
import { provideTracing, SCOPE, shared, warnOnce } from "./processor.js";
import { digest } from "./refusals.js";
import { RUN, Run, runIn } from "./run.js";
import { Server } from "./server.js";
import type { RunKilled } from "./signals.js";
import * as stamp from "./stamps.js";
import type { RunOptions, Stamps } from "./stamps.js";

const DEFAULT_URL = "http://127.0.0.1:4318";
const DEFAULT_WAIT_MS = 1_000;
const POLL_MS = 5;

export interface ConnectOptions {
  /** The agent's name in alerts and settings. */
  service: string;
  /** By default SPANWATCH_URL, else http://127.0.0.1:4318. */
  url?: string;
  /** spanwatch's own address, if `url` is a Collector's. */
  signals?: string;
  /** The server's agent token. By default SPANWATCH_TOKEN. */
  token?: string;
  /** For a private CA or a client certificate. */
  tls?: SecureContextOptions;
  /** Called once for each stopped run. An error in it is logged. */
  onKill?: (killed: RunKilled) => unknown;
  /** A run that begins within this time of connecting waits, until then at most, to learn which budgets are spent. */
  waitMs?: number;
}

type Work<T> = (run: Run) => T | PromiseLike<T>;

/** Sends this process's spans to spanwatch, and listens for signals. It returns at once, even if the server is down. */
export function connect(options: ConnectOptions): Watch {
  const service = stamp.label(String(options?.service ?? ""));
  if (!service) throw new TypeError('connect() needs the name of the agent, as in connect({ service: "shop-agent" })');
  const url = (options.url || process.env.SPANWATCH_URL || DEFAULT_URL).trim();
  const token = (options.token || process.env.SPANWATCH_TOKEN || "").trim();
  const spans = new Server(url, token, options.tls);
  const signals = options.signals ? new Server(options.signals, token, options.tls) : spans;
  provideTracing(service);
  return new Watch(new Link(service, spans, signals), options);
}

/** An agent's connection to spanwatch. Make one with `connect()`, and share it. */
export class Watch {
  readonly #link: Link;
  readonly #onKill: ConnectOptions["onKill"];
  /** The link holds runs only weakly, and a run's function may be waiting for nothing but its kill. */
  readonly #working = new Set<Run>();
  #informedBy: number;

  /** @internal */
  constructor(link: Link, options: ConnectOptions) {
    this.#link = link;
    this.#onKill = options.onKill;
    this.#informedBy = performance.now() + (options.waitMs ?? DEFAULT_WAIT_MS);
    void link.listener.informed.then(() => (this.#informedBy = 0));
    shared.links.push(link);
  }

  /** Counts of this process's spans. */
  get stats(): { sent: number; dropped: number } {
    return { ...this.#link.spans.stats };
  }

  /**
   * Does `work` as one run, and gives its result. If the run is killed, it rejects with `RunKilled`, whatever `work`
   * returned or threw. Inside another run, here or in the process that called us, it is a sub-agent of that run.
   */
  run<T>(name: string, work: Work<T>): Promise<T>;
  run<T>(name: string, options: RunOptions, work: Work<T>): Promise<T>;
  async run<T>(name: string, ...rest: [Work<T>] | [RunOptions, Work<T>]): Promise<T> {
    const [options, work] = rest.length === 1 ? [{}, rest[0]] : rest;
    if (typeof work !== "function") throw new TypeError("watch.run() takes a name, options if any, and a function");
    const [dimensions, budget] = [stamp.dimensionStamps(options), stamp.budgetStamps(options.budget)];
    const outer = runIn(context.active());
    if (outer?.open) return this.#runNested(outer, startSpan(name, "agent", dimensions), work);

    const patience = this.#informedBy - performance.now();
    if (patience > 0) await within(patience, this.#link.listener.informed, undefined);
    const joined = inherited(outer);
    const traceId = trace.getSpanContext(context.active())?.traceId;
    if (joined && traceId && this.#link.listener.stream) {
      await this.#link.askAbout(traceId, String(joined[stamp.RUN_ID]));
    }
    const { run, span } = this.#start(name, dimensions, budget, joined);
    this.#working.add(run);
    try {
      return holdForEvents(run, await perform(run, span, work));
    } finally {
      this.#working.delete(run);
      run.returned();
    }
  }

  async #runNested<T>(run: Run, span: Span, work: Work<T>): Promise<T> {
    try {
      return await perform(run, span, work);
    } finally {
      span.end();
    }
  }

  #start(name: string, dimensions: Stamps, budget: Stamps, joined: Stamps | undefined): { run: Run; span: Span } {
    const link = this.#link;
    // A sub-agent's budget would be held against the whole run, so only the root's counts.
    const stamps = { [stamp.AGENT]: link.service, ...dimensions, ...(joined ?? budget) };
    const span = startSpan(name, joined ? "agent" : "workflow", stamps);
    if (!shared.started.has(span)) {
      warnOnce(
        "spanwatch cannot see a run's spans: add its spanProcessor to your tracer provider, and record every run",
      );
    }
    const run = new Run(link, span, stamps, (killed) => void this.#callHook(killed));
    shared.runs.set(span, run);
    if (joined) link.listener.follow(String(joined[stamp.AGENT]));
    else this.#admit(run, span);
    return { run, span };
  }

  /** Kills a run that is about to begin, if the server would. The stamps on its span stand for a receipt. */
  #admit(run: Run, span: Span): void {
    const { traceId, runId } = run;
    const { resource } = span as Partial<ReadableSpan>;
    const dimensions = stamp.dimensionsOf({ ...resource?.attributes, ...run.stamps });
    const refusal = this.#link.listener.refusals.refusal(this.#link.service, dimensions, traceId);
    if (!refusal) return;
    const { cause, reason } = refusal;
    span.setAttributes({ [stamp.REFUSAL]: cause, [stamp.REFUSAL_REASON]: reason });
    const detector = cause.slice(0, cause.indexOf("/"));
    run.kill({ id: digest(traceId, runId), action: "kill", trace_id: traceId, run_id: runId, detector, reason });
  }

  async #callHook(killed: RunKilled): Promise<void> {
    try {
      await this.#onKill?.(killed);
    } catch (error) {
      console.error("spanwatch: the onKill hook failed:", error);
    }
  }

  /** Whether signals can reach us now, after waiting up to `timeoutMs` for that. Nothing needs to wait. */
  async ready(timeoutMs = 0): Promise<boolean> {
    const deadline = performance.now() + timeoutMs;
    while (!this.#link.listener.listening && performance.now() < deadline) await sleep(POLL_MS);
    return this.#link.listener.listening;
  }

  /** Waits until the server has every ended span. False if it cannot be reached in time. */
  flush(timeoutMs = 10_000): Promise<boolean> {
    return this.#link.flush(timeoutMs);
  }

  /** Flushes and disconnects. A program that simply ends need not call it. */
  async close(): Promise<void> {
    shared.links = shared.links.filter((link) => link !== this.#link);
    await this.#link.close();
  }
}

/** A response of server-sent events does its work after it has been returned, so the run lasts until its end. */
function holdForEvents<T>(run: Run, result: T): T {
  const isEvents = result instanceof Response && result.headers.get("content-type")?.startsWith("text/event-stream");
  if (!isEvents || !result.body || result.body.locked || result.url) return result; // `fetch` gives the ones with a URL
  const { readable, writable } = new TransformStream();
  const release = run.hold();
  result.body.pipeTo(writable).then(release, release);
  return new Response(readable, result) as T;
}

function startSpan(name: string, kind: "workflow" | "agent", stamps: Stamps): Span {
  const attributes = { "gen_ai.operation.name": `invoke_${kind}`, [`gen_ai.${kind}.name`]: name, ...stamps };
  return trace.getTracer(SCOPE).startSpan(name, { attributes });
}

/** The stamps of a run that began in another process, if its baggage and its trace have both come along. */
function inherited(ended: Run | undefined): Stamps | undefined {
  const baggage = propagation.getActiveBaggage();
  const [runId, agent] = [stamp.RUN_ID, stamp.AGENT].map((key) => stamp.label(baggage?.getEntry(key)?.value ?? ""));
  const parent = trace.getSpanContext(context.active());
  if (runId && agent && runId !== ended?.runId && parent && isSpanContextValid(parent)) {
    return { [stamp.RUN_ID]: runId, [stamp.AGENT]: agent };
  }
}

/** Calls `work` inside the run and the span, unless the run is killed. */
async function perform<T>(run: Run, span: Span, work: Work<T>): Promise<T> {
  let baggage = propagation.getActiveBaggage() ?? propagation.createBaggage();
  for (const key of [stamp.RUN_ID, stamp.AGENT]) baggage = baggage.setEntry(key, { value: String(run.stamps[key]) });
  const inside = propagation.setBaggage(trace.setSpan(context.active(), span), baggage).setValue(RUN, run);
  try {
    run.check();
    const result = await context.with(inside, work, undefined, run);
    run.check();
    return result;
  } catch (error) {
    run.check();
    span.setAttribute("error.type", error instanceof Error ? error.name : "_OTHER");
    span.setStatus({ code: SpanStatusCode.ERROR, message: error instanceof Error ? error.message : undefined });
    throw error;
  }
}
