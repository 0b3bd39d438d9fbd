/** Spans or receipts on their way out: sent at once, on the stream if it is open, and held while the server is away. */

import { finished } from "node:stream/promises";
import { BadAnswer, type Server } from "./server.js";
import { LARGEST_MESSAGE, type Stream } from "./stream.js";

const MOST_HELD_BYTES = 16 << 20;
const MOST_UNACKNOWLEDGED_BYTES = 2 << 20;
const SILENCE_MS = 10_000;

export interface Destination {
  path: string;
  contentType: string;
  /** Messages are joined into requests of up to this size. */
  batchBytes: number;
  /** A request's body as a message on the stream. */
  asMessage: (body: Buffer) => Uint8Array | string;
}

export class Sender {
  readonly stats = { sent: 0, dropped: 0 };
  readonly #server: Server;
  readonly #destination: Destination;
  readonly #stream: () => Stream | undefined;
  #unacknowledgedBytes = 0;
  /** What a stream has failed to acknowledge goes as requests, whose answers say when to try again. */
  #resending = false;
  #held: Uint8Array[] = [];
  #heldBytes = 0;
  #next: NodeJS.Timeout | undefined;
  #sending: Promise<boolean> | undefined;
  #closed = false;

  constructor(server: Server, destination: Destination, stream: () => Stream | undefined) {
    this.#stream = stream;
    this.#server = server;
    this.#destination = destination;
  }

  get busy(): boolean {
    return Boolean(this.#held.length || this.#sending || this.#unacknowledgedBytes);
  }

  add(message: Uint8Array): void {
    if (this.#closed) return;
    this.#held.push(message);
    this.#heldBytes += message.length;
    // One message of any size may wait, since a long prompt is no reason to lose its span.
    while (this.#heldBytes > MOST_HELD_BYTES && this.#held.length > 1) {
      this.drop(this.#take(0).length, "the server is away, or takes them too slowly");
    }
    if (!this.#sending) this.#schedule(0); // spans that end together go together
  }

  /** Tries now to send all that is held, and says whether that worked. */
  async flush(): Promise<boolean> {
    if (!(await this.#sendNow())) return false;
    if (!this.#unacknowledgedBytes) return true;
    return (await this.#stream()?.probe()) || this.#sendNow();
  }

  #sendNow(): Promise<boolean> {
    clearTimeout(this.#next);
    this.#next = undefined;
    if (this.#held.length) this.#sending ??= this.#sendAll();
    return this.#sending ?? Promise.resolve(true);
  }

  drop(count: number, why: string): void {
    if (count && !this.stats.dropped) console.warn(`spanwatch drops what is for ${this.#destination.path}, as ${why}`);
    this.stats.dropped += count;
  }

  close(): void {
    this.#closed = true;
    clearTimeout(this.#next);
    this.drop(this.#take(Infinity).length, "the connection was closed before the server took them");
  }

  #schedule(milliseconds: number): void {
    this.#next ??= setTimeout(() => this.#sendNow(), milliseconds).unref();
  }

  async #sendAll(): Promise<boolean> {
    try {
      while (this.#held.length) await this.#send(this.#take(this.#destination.batchBytes));
      this.#resending = false;
      return true;
    } catch (error) {
      if (!this.#closed) this.#schedule(this.#server.failed(this.#destination.path, error));
      return false;
    } finally {
      this.#sending = undefined;
    }
  }

  async #send(batch: Uint8Array[]): Promise<void> {
    const { path, contentType } = this.#destination;
    const body = Buffer.concat(batch); // protobuf messages merge when they are joined
    const stream = this.#resending || body.length > LARGEST_MESSAGE ? undefined : this.#stream();
    if (stream) return this.#sendOn(stream, batch, body);
    try {
      const headers = { "Content-Type": contentType };
      await finished((await this.#server.request({ path, headers, body, silenceMs: SILENCE_MS })).resume());
      this.stats.sent += batch.length;
    } catch (error) {
      if (this.#closed || (error instanceof BadAnswer && error.final)) {
        this.drop(batch.length, `the server did not take them: ${(error as Error).message}`);
      } else {
        this.#holdAgain(batch, body.length);
        throw error;
      }
    }
    this.#server.worked(path);
  }

  /** It waits for the server only when much is unacknowledged. */
  async #sendOn(stream: Stream, batch: Uint8Array[], body: Buffer): Promise<void> {
    const { length } = body;
    this.#unacknowledgedBytes += length;
    stream.send(this.#destination.asMessage(body), (acknowledged) => {
      this.#unacknowledgedBytes -= length;
      if (acknowledged) {
        this.stats.sent += batch.length;
      } else if (this.#closed) {
        this.drop(batch.length, "the connection was closed before the server took them");
      } else {
        this.#holdAgain(batch, length);
        this.#schedule(0);
      }
    });
    if (this.#unacknowledgedBytes > MOST_UNACKNOWLEDGED_BYTES) await stream.ask();
  }

  #holdAgain(batch: Uint8Array[], bytes: number): void {
    this.#held = [...batch, ...this.#held];
    this.#heldBytes += bytes;
    this.#resending = true;
  }

  /** Removes the oldest messages: as many as fit in `bytes`, and at least one. */
  #take(bytes: number): Uint8Array[] {
    let size = 0;
    const tooMany = this.#held.findIndex((message, index) => (size += message.length) > bytes && index > 0);
    const taken = this.#held.splice(0, tooMany < 0 ? this.#held.length : tooMany);
    for (const message of taken) this.#heldBytes -= message.length;
    return taken;
  }
}
