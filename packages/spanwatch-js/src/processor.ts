/** The span processor: it finds each span's run, stamps the span, and passes it on as it ends. */

import { type Context, type ProxyTracerProvider, type Span, trace } from "@opentelemetry/api";
import { defaultResource, detectResources, envDetector, resourceFromAttributes } from "@opentelemetry/resources";
import { AlwaysOnSampler, NodeTracerProvider, type ReadableSpan } from "@opentelemetry/sdk-trace-node";
import { asVersion2, type Link } from "./link.js";
import { type Run, runIn } from "./run.js";
import { AGENT, KILLED } from "./stamps.js";

/** The instrumentation scope of a run's own span. */
export const SCOPE = "spanwatch.agent";

interface Shared {
  /** Spans outside any run go to the newest. */
  links: Link[];
  runs: WeakMap<object, Run>;
  /** The spans that the processor has seen start. */
  started: WeakSet<object>;
  warnings: Set<string>;
}

// On the global object, because a bundler may give each route its own copy of this module.
const store = globalThis as Record<symbol, Shared | undefined>;
export const shared = (store[Symbol.for("spanwatch.processor.1")] ??= {
  links: [],
  runs: new WeakMap(),
  started: new WeakSet(),
  warnings: new Set(),
});

export function warnOnce(warning: string): void {
  if (!shared.warnings.has(warning)) console.warn(warning);
  shared.warnings.add(warning);
}

/** Put this among the `spanProcessors` of a tracer provider that you set up yourself. */
export const spanProcessor = {
  // Spans are typed loosely, so that this fits a provider of 1.x as well as of 2.x.
  onStart(started: Span, parentContext: Context) {
    const span = started as Span & ReadableSpan;
    shared.started.add(span);
    const run = runOf(span, parentContext);
    if (!run) {
      const link = shared.links.at(-1);
      if (link && !(AGENT in span.attributes)) span.setAttribute(AGENT, link.service);
      return;
    }
    shared.runs.set(span, run);
    run.spans.add(span);
    span.setAttributes({ ...run.stamps, ...(run.killed && { [KILLED]: true }) });
    if (!run.open && !run.killed && "gen_ai.operation.name" in span.attributes) {
      warnOnce("spanwatch cannot stop a call that starts after its run has ended: await it in the run, or guard() it");
    }
  },

  onEnd(span: object) {
    const run = shared.runs.get(span);
    run?.spans.delete(span as Span);
    (run?.link ?? shared.links.at(-1))?.send(span as ReadableSpan);
  },

  async forceFlush() {
    await Promise.all(shared.links.map((link) => link.flush(10_000)));
  },

  async shutdown() {
    await Promise.all(shared.links.splice(0).map((link) => link.close()));
  },
};

function runOf(span: Span & ReadableSpan, parentContext: Context): Run | undefined {
  const parent = trace.getSpan(parentContext);
  const run = runIn(parentContext) ?? (parent && shared.runs.get(parent));
  const startsNextRun = !run?.open && asVersion2(span).instrumentationScope.name === SCOPE;
  return run?.traceId === span.spanContext().traceId && !startsNextRun ? run : undefined;
}

/** Registers a tracer provider, unless there is one. */
export function provideTracing(service: string): void {
  if ((trace.getTracerProvider() as ProxyTracerProvider).getDelegateTracer(SCOPE)) return;
  const resource = defaultResource()
    .merge(detectResources({ detectors: [envDetector] }))
    .merge(resourceFromAttributes({ "service.name": service }));
  new NodeTracerProvider({ resource, sampler: new AlwaysOnSampler(), spanProcessors: [spanProcessor] }).register();
}
