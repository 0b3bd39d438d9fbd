/** Requests to the server. They use `node:http` because a socket of `fetch` would keep the process alive. */

import http from "node:http";
import https from "node:https";
import type { SecureContextOptions } from "node:tls";
import { context, ROOT_CONTEXT } from "@opentelemetry/api";
import { suppressTracing } from "@opentelemetry/core";
import { WebSocket } from "ws";
import { proxyFor, TunnelAgent } from "./proxy.js";

/** A socket that is still connecting holds the process whatever we do, so it gets little time. */
const CONNECT_MS = 3_000;
/** A connection can die unnoticed while it is idle, as when a process is frozen. One in doubt gets only this long. */
export const PROBE_MS = 1_000;
const HANDSHAKE_MS = 10_000;
const FIRST_WAIT_MS = 50;
const LONGEST_WAIT_MS = 2_000;
const LONGEST_RETRY_AFTER_MS = 60_000;

/** The server answered with an error. */
export class BadAnswer extends Error {
  readonly status: number;
  readonly retryAfterMs: number;
  /** Whether the same bytes would be refused again. */
  readonly final: boolean;

  constructor({ statusCode = 0, statusMessage, headers }: http.IncomingMessage) {
    super(`it answered ${statusCode} ${statusMessage}${[401, 403].includes(statusCode) ? "; check the token" : ""}`);
    this.status = statusCode;
    this.retryAfterMs = Math.min(Number(headers["retry-after"]) * 1000 || 0, LONGEST_RETRY_AFTER_MS);
    this.final = [400, 413, 415, 422].includes(statusCode);
  }
}

interface Request {
  path: string;
  headers: Record<string, string>;
  body?: Uint8Array;
  /** How long the server may say nothing. */
  silenceMs: number;
  signal?: AbortSignal;
}

export class Server {
  readonly #base: string;
  readonly #client: typeof http | typeof https;
  readonly #agent: http.Agent;
  readonly #headers: Record<string, string>;
  /** By job, while it fails. */
  readonly #waits = new Map<string, number>();
  #answeredAt = 0;

  constructor(url: string, token: string, tls?: SecureContextOptions) {
    const parsed = URL.canParse(url) ? new URL(url) : undefined;
    if (url.includes("@")) throw new TypeError("give credentials as token, not in the URL");
    if (!parsed || !["http:", "https:"].includes(parsed.protocol)) {
      throw new TypeError(`the server is http://HOST:PORT or https://HOST:PORT, not ${JSON.stringify(url)}`);
    }
    if (/[^ -~]/.test(token)) throw new TypeError("the token has characters that an HTTP header cannot carry");
    this.#base = parsed.origin + parsed.pathname.replace(/(\/v1\/traces)?\/*$/, "");
    this.#client = parsed.protocol === "https:" ? https : http;
    const proxy = proxyFor(parsed);
    const options = { keepAlive: true, ...tls };
    this.#agent = proxy ? new TunnelAgent(proxy, CONNECT_MS, options) : new this.#client.Agent(options);
    this.#headers = token ? { Authorization: `Bearer ${token}` } : {};
  }

  /** Resolves once a good answer has begun. */
  request(request: Request): Promise<http.IncomingMessage> {
    // With HTTP instrumented, each request for a span would make another span.
    return context.with(suppressTracing(ROOT_CONTEXT), () => this.#send(request));
  }

  #send(wanted: Request): Promise<http.IncomingMessage> {
    const { path, headers, body, silenceMs, signal } = wanted;
    return new Promise((resolve, reject) => {
      const request = this.#client.request(this.#base + path, {
        method: body ? "POST" : "GET",
        headers: { ...this.#headers, ...headers },
        agent: this.#agent,
        timeout: CONNECT_MS,
        signal,
      });
      const inDoubt = body && request.reusedSocket && Date.now() - this.#answeredAt > PROBE_MS;
      request.setTimeout(inDoubt ? PROBE_MS : silenceMs, () => request.destroy(new Error("it does not answer")));
      request.on("socket", (socket) => socket.unref());
      request.on("error", (error) => (inDoubt ? resolve(this.#send(wanted)) : reject(error)));
      request.on("response", (response) => {
        this.#answeredAt = Date.now();
        if ((response.statusCode ?? 0) < 300) return resolve(response);
        response.resume();
        reject(new BadAnswer(response));
      });
      request.end(body);
    });
  }

  /** Resolves with what `begin` makes of the open socket, which it gets before any message can be missed. */
  upgrade<T>(path: string, protocol: string, begin: (socket: WebSocket) => T): Promise<T> {
    const open = (resolve: (value: T) => void, reject: (error: Error) => void) => {
      const socket = new WebSocket(this.#base.replace("http", "ws") + path, protocol, {
        headers: this.#headers,
        agent: this.#agent,
        perMessageDeflate: false,
        handshakeTimeout: CONNECT_MS,
        finishRequest(request) {
          request.setTimeout(HANDSHAKE_MS);
          request.on("socket", (connection) => connection.unref());
          request.end();
        },
      });
      socket.on("error", reject);
      socket.on("open", () => resolve(begin(socket)));
      socket.on("unexpected-response", (_, response) => {
        reject(new BadAnswer(response));
        socket.terminate();
      });
    };
    return context.with(suppressTracing(ROOT_CONTEXT), () => new Promise(open));
  }

  /** Says once that the server is out of reach, and gives the milliseconds to wait before the job's next try. */
  failed(job: string, error: unknown): number {
    if (!this.#waits.size) {
      const cause = (error as Error).message || (error as NodeJS.ErrnoException).code;
      console.warn(`spanwatch at ${this.#base} is unavailable (${cause}); the agent goes on, and we keep trying`);
    }
    const wait = Math.min(2 * (this.#waits.get(job) ?? FIRST_WAIT_MS / 2), LONGEST_WAIT_MS);
    this.#waits.set(job, wait);
    return Math.max((wait * (1 + Math.random())) / 2, error instanceof BadAnswer ? error.retryAfterMs : 0);
  }

  worked(job: string): void {
    this.#waits.delete(job);
  }

  close(): void {
    this.#agent.destroy();
  }
}
