// Turns spanwatch's kill signal for one trace into an AbortSignal. It needs only `fetch`: copy it into your project.

export interface Signal {
  id: string;
  action: string;
  trace_id: string;
  detector: string;
  reason: string;
  hint?: string;
}

export interface Options {
  server?: string;
  token?: string;
  /** Gets advice for the next prompt, if the server steers this run. */
  onHint?: (hint: string) => void;
}

/** The reason of an aborted signal. */
export class RunKilled extends Error {
  override name = "RunKilled";
  readonly signal: Signal;

  constructor(signal: Signal) {
    super(signal.reason);
    this.signal = signal;
  }
}

const SILENCE_MS = 30_000; // the server writes at least every 10 s

/** Call `close` when the run is over. A server that is down never aborts or delays the run. */
export function watchTrace(traceId: string, options: Options = {}): { signal: AbortSignal; close: () => void } {
  const server = (options.server ?? "http://127.0.0.1:4318").replace(/\/+$/, "");
  const headers: Record<string, string> = options.token ? { Authorization: `Bearer ${options.token}` } : {};
  const run = new AbortController();
  const listening = new AbortController();
  const heard = new Set<string>();

  async function hear(signal: Signal): Promise<void> {
    if (heard.has(signal.id)) return; // signals come again after each reconnection
    heard.add(signal.id);
    if (signal.action === "steer" && signal.hint) options.onHint?.(signal.hint);
    if (signal.action !== "kill") return;
    run.abort(new RunKilled(signal));
    listening.abort();
    await fetch(`${server}/v1/receipts`, {
      method: "POST",
      headers: { ...headers, "Content-Type": "application/json" },
      body: JSON.stringify({ signal_id: signal.id, trace_id: traceId, status: "stopped" }),
      signal: AbortSignal.timeout(3_000),
    });
  }

  async function listen(): Promise<void> {
    const silent = new AbortController();
    let timer = setTimeout(() => silent.abort(), SILENCE_MS);
    try {
      const signal = AbortSignal.any([listening.signal, silent.signal]);
      const response = await fetch(`${server}/v1/signals?trace=${traceId}`, { headers, signal });
      if (!response.ok || !response.body) throw new Error(`it answered ${response.status}`);
      let rest = "";
      for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
        clearTimeout(timer);
        timer = setTimeout(() => silent.abort(), SILENCE_MS);
        const lines = (rest + text).split("\n");
        rest = lines.pop() ?? "";
        for (const line of lines) if (line.startsWith("data:")) await hear(JSON.parse(line.slice(5)));
      }
    } finally {
      clearTimeout(timer);
    }
  }

  void (async () => {
    let warned = false;
    for (let wait = 100; !listening.signal.aborted; wait = Math.min(wait * 2, 2_000)) {
      await listen().catch((error) => {
        if (!warned && !listening.signal.aborted) console.warn(`spanwatch at ${server} is unavailable: ${error}`);
        warned = true;
      });
      if (!listening.signal.aborted) await new Promise((resolve) => setTimeout(resolve, wait));
    }
  })();

  return { signal: run.signal, close: () => listening.abort() };
}
