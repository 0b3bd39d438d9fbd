/** A stand-in for the server's side of the protocol, which keeps what it is sent and misbehaves on demand. */

import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { buffer } from "node:stream/consumers";
import type { TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { connect, type ConnectOptions, type Run } from "spanwatch-js";

export async function until(condition: () => unknown): Promise<void> {
  for (const deadline = Date.now() + 30_000; !condition(); await sleep(2)) {
    if (Date.now() > deadline) throw new Error(`gave up waiting for ${condition}`);
  }
}

export async function listen(t: TestContext, handle: (request: IncomingMessage, response: ServerResponse) => void) {
  const server = createServer(handle);
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
}

export class StandIn {
  url = "";
  /** The bytes of the spans that it has accepted. Text in protobuf can be searched as it is. */
  bytes = Buffer.alloc(0);
  readonly receipts: Record<string, string>[] = [];
  readonly listeners: { query: URLSearchParams; token?: string; response: ServerResponse }[] = [];
  /** Statuses to give in place of 200, in order. */
  readonly answers: number[] = [];
  /** The refusal list, without its lease. With none it is an older server. */
  refusals: Record<string, unknown> | undefined = {};

  get spans(): string {
    return this.bytes.toString();
  }

  static async start(t: TestContext): Promise<StandIn> {
    const server = new StandIn();
    server.url = await listen(t, (request, response) => void server.#handle(request, response));
    return server;
  }

  async #handle(request: IncomingMessage, response: ServerResponse): Promise<void> {
    const { pathname, searchParams } = new URL(request.url ?? "", this.url);
    if (pathname === "/v1/signals") {
      response.writeHead(200, {
        "Content-Type": "text/event-stream",
        ...(this.refusals && { "Spanwatch-Refusals": "1" }),
      });
      this.listeners.push({ query: searchParams, token: request.headers.authorization, response });
      if (this.refusals) this.change({ ...this.refusals, lease: { type: "lease", expires: 60, ttl: 60 } });
      this.write(": ready\n\n");
      return;
    }
    if (pathname === "/v1/stream") return void response.writeHead(404).end(); // so the library falls back
    const body = await buffer(request);
    response.statusCode = this.answers.shift() ?? 200;
    if (response.statusCode === 200 && pathname === "/v1/traces") this.bytes = Buffer.concat([this.bytes, body]);
    if (response.statusCode === 200 && pathname === "/v1/receipts") this.receipts.push(JSON.parse(`${body}`));
    response.end();
  }

  write(text: string): void {
    for (const { response } of this.listeners) if (!response.writableEnded) response.write(text);
  }

  change(entries: Record<string, unknown>): void {
    this.write(`event: refusals\ndata: ${JSON.stringify(entries)}\n\n`);
  }

  signal(run: Pick<Run, "traceId" | "runId">, fields: Record<string, unknown> = {}): string {
    const id = randomBytes(8).toString("hex");
    const kill = { id, action: "kill", trace_id: run.traceId, run_id: run.runId, expires: 3600, ttl: 3600 };
    this.write(`data: ${JSON.stringify({ ...kill, detector: "loop", reason: "search repeats", ...fields })}\n\n`);
    return id;
  }

  /** Resolves once the run knows. */
  async kill(run: Run): Promise<string> {
    const id = this.signal(run);
    await until(() => run.killed);
    return id;
  }
}

export async function connected(t: TestContext, options: Partial<ConnectOptions> = {}) {
  t.after(() => watch.close()); // before the server closes
  const server = await StandIn.start(t);
  const watch = connect({ service: "shop-agent", url: server.url, ...options });
  await watch.ready(30_000);
  return { server, watch };
}

/** What the library warns of from now on. */
export function warnings(t: TestContext): () => string[] {
  const { mock } = t.mock.method(console, "warn", () => {});
  return () => mock.calls.map((call) => call.arguments[0] as string);
}
