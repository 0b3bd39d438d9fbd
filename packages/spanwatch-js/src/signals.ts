/** Signals from the server, and the error that a kill turns into. */

export interface Signal {
  id: string;
  /** "steer" or "kill"; a newer server may send others. */
  action: string;
  trace_id: string;
  /** Empty means every run of the trace. */
  run_id?: string;
  detector: string;
  reason: string;
  hint?: string;
  /** The seconds that it had left as it was handed to us. */
  ttl?: number;
}

const STOPPED_MESSAGE = "This request was stopped before it could finish.";
const LIMIT_MESSAGE = "This request was stopped because a usage limit was reached.";
const BRAND = Symbol.for("spanwatch.RunKilled");

/** Ends a run that spanwatch has stopped. `message` is fit to show a customer, and `reason` is for you. */
export class RunKilled extends Error {
  override readonly name = "RunKilled";
  readonly reason: string;
  readonly detector: string;
  readonly traceId: string;
  readonly runId: string;
  readonly signalId: string;

  constructor(signal: Signal) {
    super(signal.detector === "budget" ? LIMIT_MESSAGE : STOPPED_MESSAGE);
    this.reason = signal.reason;
    this.detector = signal.detector;
    this.traceId = signal.trace_id;
    this.runId = signal.run_id ?? "";
    this.signalId = signal.id;
    Object.defineProperty(this, BRAND, { value: true });
  }

  /** A bundler may give each route its own copy of this class. */
  static override [Symbol.hasInstance](value: unknown): boolean {
    return value instanceof Error && BRAND in value;
  }
}
