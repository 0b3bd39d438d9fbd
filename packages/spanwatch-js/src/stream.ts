/** One connection of the stream: it numbers what it sends, says which runs we hold, and passes on what it hears. */

import type { WebSocket } from "ws";
import type { RefusalList } from "./refusals.js";
import { PROBE_MS } from "./server.js";

export const PROTOCOL = "spanwatch.v1";
export const LARGEST_MESSAGE = 1 << 20;
const SILENCE_MS = 20_000; // the server writes every 5 s
const GATHER_MS = 50; // in which a short run may end, or a span may take the news along
const IDS_AT_ONCE = 10_000;

export type RefusalChanges = Parameters<RefusalList["update"]>[0];

export interface ServerMessage {
  signals?: unknown[];
  refusals?: RefusalChanges;
  ack?: number;
}

export class Stream {
  /** Of the messages that we have sent. */
  acknowledged = 0;
  /** Resolves with the reason. */
  readonly ended: Promise<Error>;
  #end = (_: Error) => {};
  #open = true;
  readonly #socket: WebSocket;
  readonly #holds: (id: string) => boolean;
  /** The ids that the server takes us to hold, and those that may have changed since. */
  readonly #told = new Set<string>();
  readonly #changed = new Set<string>();
  readonly #waiting: { number: number; answer: (acknowledged: boolean) => void }[] = [];
  #sent = 0;
  #gathering: NodeJS.Timeout | undefined;
  readonly #silence = setTimeout(() => this.close(new Error("it does not answer")), SILENCE_MS).unref();

  constructor(socket: WebSocket, holds: (id: string) => boolean, hear: (message: ServerMessage) => void) {
    this.#socket = socket;
    this.#holds = holds;
    this.ended = new Promise((resolve) => (this.#end = resolve));
    socket.on("error", (error) => this.close(error));
    socket.on("close", (code, reason) => this.close(new Error(`it closed the stream: ${reason.toString() || code}`)));
    socket.on("message", (data) => {
      try {
        const message: ServerMessage = JSON.parse(data.toString());
        this.#silence.refresh();
        hear(message);
        this.acknowledged = message.ack ?? this.acknowledged;
        while (this.#waiting[0] && this.#waiting[0].number <= this.acknowledged) this.#waiting.shift()?.answer(true);
      } catch (error) {
        this.close(error as Error);
      }
    });
  }

  /** We have begun or ceased to hold this id. A release waits for our next message. */
  changed(id: string): void {
    if (this.#holds(id) === this.#told.has(id)) return void this.#changed.delete(id);
    this.#changed.add(id);
    if (this.#holds(id)) this.#gathering ??= setTimeout(() => this.#tell(), GATHER_MS).unref();
  }

  /** `answer` learns whether the message was acknowledged before the stream ended. */
  send(message: Uint8Array | string, answer: (acknowledged: boolean) => void): void {
    this.#tell();
    this.#write(message);
    if (this.#open) this.#waiting.push({ number: this.#sent, answer });
    else answer(false);
  }

  /** Asks for an acknowledgement of all that we have sent, which also follows the signals for all that we hold. */
  ask(): Promise<boolean> {
    return new Promise((resolve) => this.send(JSON.stringify({ ack: true }), resolve));
  }

  /** As `ask`, but a connection that does not answer at once is given up, so that another can be tried. */
  probe(): Promise<boolean> {
    const timer = setTimeout(() => this.close(new Error("it does not answer")), PROBE_MS).unref();
    return this.ask().finally(() => clearTimeout(timer));
  }

  close(reason: Error): void {
    this.#open = false;
    clearTimeout(this.#silence);
    this.#socket.terminate();
    // The newest first, since each goes back to the front of its queue.
    for (const { answer } of this.#waiting.splice(0).reverse()) answer(false);
    this.#end(reason);
  }

  #tell(): void {
    clearTimeout(this.#gathering);
    this.#gathering = undefined;
    const changed = [...this.#changed];
    this.#changed.clear();
    while (changed.length) {
      const message = { hold: [] as string[], release: [] as string[] };
      for (const id of changed.splice(0, IDS_AT_ONCE)) {
        (this.#told.delete(id) ? message.release : message.hold).push(id);
      }
      for (const id of message.hold) this.#told.add(id);
      this.#write(JSON.stringify(message));
    }
  }

  #write(message: Uint8Array | string): void {
    this.#sent += 1;
    try {
      this.#socket.send(message);
    } catch (error) {
      this.close(error as Error);
    }
  }
}
