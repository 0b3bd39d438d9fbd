/** Keeps the server's event stream open, for signals and the refusal list. */

import type { IncomingMessage } from "node:http";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { RefusalList } from "./refusals.js";
import type { Server } from "./server.js";
import type { Signal } from "./signals.js";

const SILENCE_MS = 30_000; // the server writes at least every 10 s
const MOST_CALLERS = 32;
const JOB = "signals";

export class Listener {
  refusals = new RefusalList();
  /** Whether signals can reach us now. */
  listening = false;
  /** Resolves when the refusal list has come, or the first try to get it has failed. */
  readonly informed: Promise<void>;
  #inform = () => {};
  readonly #server: Server;
  readonly #service: string;
  readonly #hear: (signal: Signal) => void;
  /** The agents whose runs have come here through baggage. */
  #callers: string[] = [];
  #connection = new AbortController();
  #closed = false;

  constructor(server: Server, service: string, hear: (signal: Signal) => void) {
    this.#server = server;
    this.#service = service;
    this.#hear = hear;
    this.informed = new Promise((resolve) => (this.#inform = resolve));
    void this.#keepListening();
  }

  /** Listen for another agent's signals too, since one of its runs goes on here. */
  follow(agent: string): void {
    if (agent === this.#service || this.#callers.includes(agent)) return;
    this.#callers = [...this.#callers, agent].slice(-MOST_CALLERS);
    this.#connection.abort();
  }

  close(): void {
    this.#closed = true;
    this.refusals = new RefusalList();
    this.#connection.abort();
    this.#inform();
  }

  async #keepListening(): Promise<void> {
    while (!this.#closed) {
      const { signal } = (this.#connection = new AbortController());
      const error = await this.#listen(signal).catch((error: unknown) => error);
      this.listening = false;
      if (!signal.aborted) {
        this.#inform();
        await sleep(this.#server.failed(JOB, error), undefined, { ref: false });
      }
    }
  }

  async #listen(signal: AbortSignal): Promise<never> {
    const query = new URLSearchParams({ refusals: "1" });
    for (const service of [this.#service, ...this.#callers]) query.append("service", service);
    const headers = { Accept: "text/event-stream" };
    const response = await this.#server.request({
      path: `/v1/signals?${query}`,
      headers,
      silenceMs: SILENCE_MS,
      signal,
    });
    try {
      if (!response.headers["content-type"]?.startsWith(headers.Accept)) {
        throw new Error("it does not answer as a spanwatch server does");
      }
      this.#server.worked(JOB);
      await this.#read(response);
      throw new Error("it closed the connection");
    } finally {
      response.destroy();
    }
  }

  async #read(response: IncomingMessage): Promise<void> {
    const refusals = new RefusalList();
    if (!response.headers["spanwatch-refusals"]) this.#adopt(refusals); // an older server
    let event = "";
    for await (const line of createInterface({ input: response, crlfDelay: Infinity })) {
      if (!line) {
        event = "";
      } else if (line.startsWith("event:")) {
        event = line.slice("event:".length).trim();
      } else if (line.startsWith("data:") && event === "refusals") {
        refusals.update(JSON.parse(line.slice("data:".length)));
        if (refusals.leasedUntil) this.#adopt(refusals); // the lease comes last
      } else if (line.startsWith("data:")) {
        const signal = parseSignal(line.slice("data:".length));
        if (signal) this.#hear(signal);
      }
    }
  }

  #adopt(refusals: RefusalList): void {
    if (this.#closed) return;
    this.refusals = refusals;
    this.listening = true;
    this.#inform();
  }
}

function parseSignal(data: string): Signal | undefined {
  try {
    const signal = JSON.parse(data);
    return [signal.id, signal.action, signal.trace_id].every((field) => typeof field === "string") ? signal : undefined;
  } catch {
    return undefined;
  }
}
