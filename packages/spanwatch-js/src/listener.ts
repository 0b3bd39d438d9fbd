/** Keeps the stream open, for signals and the refusal list. Where it cannot be, they come as server-sent events. */

import type { IncomingMessage } from "node:http";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { RefusalList } from "./refusals.js";
import { BadAnswer, type Server } from "./server.js";
import type { Signal } from "./signals.js";
import { PROTOCOL, type RefusalChanges, type ServerMessage, Stream } from "./stream.js";

const SILENCE_MS = 30_000; // the server writes at least every 10 s
const MOST_CALLERS = 32;
const JOB = "signals";
const FIRST_RETRY_MS = 5_000;
const LONGEST_RETRY_MS = 300_000;
/** Attempts in a row that get no acknowledgement. A slow server gets a second chance, as events would cost it more. */
const MOST_FALSE_STARTS = 2;
/** Baggage can bring anything as a run's id. */
const ID = /^([0-9a-f]{16}){1,2}$/;

export class Listener {
  refusals = new RefusalList();
  /** Whether signals can reach us now. */
  listening = false;
  stream: Stream | undefined;
  /** Resolves when the refusal list has come, or the first try to get it has failed. */
  readonly informed: Promise<void>;
  #inform = () => {};
  readonly #server: Server;
  readonly #service: string;
  readonly #hear: (signal: Signal) => void;
  /** The agents whose runs have come here through baggage. */
  #callers: string[] = [];
  /** How many runs here have each id as their own or their trace's. */
  readonly #held = new Map<string, number>();
  #falseStarts = 0;
  #connection = new AbortController();
  #closed = false;

  constructor(server: Server, service: string, hear: (signal: Signal) => void) {
    this.#server = server;
    this.#service = service;
    this.#hear = hear;
    this.informed = new Promise((resolve) => (this.#inform = resolve));
    void this.#keepListening();
  }

  /** Asks for the signals of these runs and traces. Returns the way to stop that. */
  hold(ids: string[]): () => void {
    const count = (change: number) => {
      for (const id of ids.filter((id) => ID.test(id))) {
        const holders = (this.#held.get(id) ?? 0) + change;
        if (holders) this.#held.set(id, holders);
        else this.#held.delete(id);
        this.stream?.changed(id);
      }
      if (change < 0) ids = [];
    };
    count(1);
    return () => count(-1);
  }

  /** Where there is no stream, listen for another agent's signals too, since one of its runs goes on here. */
  follow(agent: string): void {
    if (agent === this.#service || this.#callers.includes(agent)) return;
    this.#callers = [...this.#callers, agent].slice(-MOST_CALLERS);
    this.#connection.abort();
  }

  close(): void {
    this.#closed = true;
    this.refusals = new RefusalList();
    this.#connection.abort();
    this.stream?.close(new Error("the connection is closed"));
    this.#inform();
  }

  async #keepListening(): Promise<void> {
    while (!this.#closed) {
      const error = await this.#listenSomehow().catch((error: unknown) => error);
      this.listening = false;
      if (!this.#closed) {
        this.#inform();
        await sleep(this.#server.failed(JOB, error), undefined, { ref: false });
      }
    }
  }

  /** Resolves or rejects with the reason why it ended. */
  async #listenSomehow(): Promise<unknown> {
    if (!this.stream && this.#falseStarts < MOST_FALSE_STARTS) {
      await this.#open().catch((error: NodeJS.ErrnoException) => {
        if (error instanceof BadAnswer && !(error.status === 503 && error.retryAfterMs)) return; // it has no stream
        if (!(error instanceof BadAnswer) && error.code !== "ECONNREFUSED") this.#falseStarts += 1;
        throw error;
      });
    }
    if (!this.stream) await this.#fallBack();
    const { stream } = this;
    const reason = await stream?.ended;
    this.stream = undefined;
    this.#falseStarts = stream?.acknowledged ? 0 : this.#falseStarts + 1;
    return reason;
  }

  async #open(): Promise<void> {
    const refusals = new RefusalList();
    const hear = ({ signals = [], refusals: changes }: ServerMessage) => {
      for (const signal of signals.filter(isSignal)) this.#hear(signal);
      if (changes) this.#update(refusals, changes);
    };
    await this.#server.upgrade("/v1/stream?refusals=1", PROTOCOL, (socket) => {
      const stream = new Stream(socket, (id) => this.#held.has(id), hear);
      if (this.#closed || this.stream) return stream.close(new Error("it is not needed"));
      this.stream = stream;
      for (const id of this.#held.keys()) stream.changed(id);
      void stream.ask().then((answered) => answered && this.#server.worked(JOB));
      this.#connection.abort();
    });
  }

  /** Listens to events, and tries the stream now and then, until that opens. */
  async #fallBack(): Promise<void> {
    let timer: NodeJS.Timeout | undefined;
    const retry = (wait: number) => {
      const attempt = () => {
        retry(Math.min(2 * wait, LONGEST_RETRY_MS));
        this.#open().catch(() => {});
      };
      timer = setTimeout(attempt, (wait * (1 + Math.random())) / 2).unref();
    };
    retry(FIRST_RETRY_MS);
    try {
      while (!(this.stream || this.#closed)) {
        const { signal } = (this.#connection = new AbortController());
        await this.#listen(signal).catch((error: unknown) => {
          this.listening = false;
          if (!signal.aborted) throw error;
        });
      }
    } finally {
      clearTimeout(timer);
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
        this.#update(refusals, JSON.parse(line.slice("data:".length)));
      } else if (line.startsWith("data:")) {
        const signal = parseSignal(line.slice("data:".length));
        if (signal) this.#hear(signal);
      }
    }
  }

  #update(refusals: RefusalList, changes: RefusalChanges): void {
    refusals.update(changes);
    if (refusals.lease) this.#adopt(refusals); // the lease comes last
  }

  #adopt(refusals: RefusalList): void {
    if (this.#closed) return;
    this.refusals = refusals;
    this.listening = true;
    this.#inform();
  }
}

function isSignal(value: unknown): value is Signal {
  const { id, action, trace_id } = (value ?? {}) as Partial<Signal>;
  return [id, action, trace_id].every((field) => typeof field === "string");
}

function parseSignal(data: string): Signal | undefined {
  try {
    const signal = JSON.parse(data);
    return isSignal(signal) ? signal : undefined;
  } catch {
    return undefined;
  }
}
