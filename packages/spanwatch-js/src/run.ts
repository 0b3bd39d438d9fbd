/** One run of an agent in this process. */

import { type Context, context, createContextKey, type Span, SpanStatusCode } from "@opentelemetry/api";
import type { Link } from "./link.js";
import { RunKilled, type Signal } from "./signals.js";
import { DIMENSION_PREFIX, KILL_REASON, KILLED, label, RUN_ID, type Stamps } from "./stamps.js";

export const RUN = createContextKey("spanwatch-run");

/** The run of this context, even if it has ended. */
export function runIn(where: Context): Run | undefined {
  return where.getValue(RUN) as Run | undefined;
}

/** The run that the caller is in, for a tool or a framework's hook. */
export function currentRun(): Run | undefined {
  const run = runIn(context.active());
  return run?.open || run?.killed ? run : undefined;
}

/** What `watch.run()` gives its function. */
export class Run {
  readonly traceId: string;
  readonly runId: string;
  /** Set it to any short word of yours, such as "success". */
  outcome: string | undefined;
  /** @internal */
  open = true;
  /** @internal */
  readonly link: Link;
  /** @internal */
  readonly stamps: Stamps;
  /** @internal The spans that have started and not yet ended. */
  readonly spans = new Set<Span>();
  readonly #root: Span;
  readonly #abort = new AbortController();
  readonly #onKill: (killed: RunKilled) => void;
  readonly #leave: () => void;
  readonly #steers = new Set<string>();
  readonly #holds = new Set<object>();
  #steer: Signal | undefined;
  #returned = false;

  /** @internal */
  constructor(link: Link, root: Span, stamps: Stamps, onKill: (killed: RunKilled) => void) {
    this.link = link;
    this.#root = root;
    this.#onKill = onKill;
    this.stamps = { [RUN_ID]: root.spanContext().spanId, ...stamps };
    this.traceId = root.spanContext().traceId;
    this.runId = String(this.stamps[RUN_ID]);
    root.setAttributes(this.stamps);
    this.#leave = link.join(this);
  }

  /** A kill aborts it, with a `RunKilled` as its reason. Pass it to `fetch` and to your model's client. */
  get signal(): AbortSignal {
    return this.#abort.signal;
  }

  get killed(): boolean {
    return this.signal.aborted;
  }

  /** Throws `RunKilled` if the run has been killed. */
  check(): void {
    this.signal.throwIfAborted();
  }

  /** Advice from the server for the next prompt, if there is any. Each hint is given out once. */
  hint(): string | undefined {
    const steer = this.#steer;
    this.#steer = undefined;
    if (steer) this.link.acknowledge(steer);
    return steer?.hint;
  }

  /** @internal Signals come again after each reconnection. */
  hear(signal: Signal): void {
    if (signal.action === "steer" && signal.hint && !this.#steers.has(signal.id)) {
      this.#steers.add(signal.id);
      this.#steer = signal;
    } else if (signal.action === "kill") {
      this.link.acknowledge(signal);
      this.kill(signal);
    }
  }

  /** @internal */
  kill(signal: Signal): void {
    if (this.killed) return;
    for (const span of this.spans) span.setAttribute(KILLED, true);
    this.#root.setAttributes({ [KILLED]: true, [KILL_REASON]: signal.reason });
    this.#root.setStatus({ code: SpanStatusCode.ERROR, message: `killed: ${signal.reason}` });
    this.#abort.abort(new RunKilled(signal));
    this.#endIfDone();
  }

  /** @internal Keeps the run open, past the end of its function, until an abort or a call of what this gives. */
  hold(abort?: AbortSignal): () => void {
    const release = () => {
      abort?.removeEventListener("abort", release);
      this.#holds.delete(release);
      this.#endIfDone();
    };
    this.#holds.add(release);
    abort?.addEventListener("abort", release);
    return release;
  }

  /** @internal Its function has returned or thrown. */
  returned(): void {
    this.#returned = true;
    this.#endIfDone();
  }

  #endIfDone(): void {
    if (!this.open || !this.#returned || (this.#holds.size && !this.killed)) return;
    this.open = false;
    this.#leave();
    if (this.outcome !== undefined) this.#root.setAttribute(`${DIMENSION_PREFIX}outcome`, label(String(this.outcome)));
    this.#root.end();
    if (this.killed) this.#onKill(this.signal.reason);
  }
}
