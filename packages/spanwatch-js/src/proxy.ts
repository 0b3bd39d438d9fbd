/** HTTPS_PROXY, as the Python library reads it. A proxy that hangs must not keep the process alive. */

import http from "node:http";
import https from "node:https";
import { isIPv6 } from "node:net";
import { unescape } from "node:querystring";
import type { Duplex } from "node:stream";

/** The proxy for an https:// server, unless NO_PROXY names the server or a domain above it. */
export function proxyFor({ protocol, host, hostname }: URL): URL | undefined {
  const given = process.env.https_proxy ?? process.env.HTTPS_PROXY;
  const exempt = (process.env.no_proxy ?? process.env.NO_PROXY ?? "").toLowerCase().split(",");
  const covers = (name: string) => name === "*" || [host, hostname].some((ours) => `.${ours}`.endsWith(`.${name}`));
  if (protocol !== "https:" || !given || exempt.some((name) => covers(name.trim().replace(/^\./, "")))) return;
  const address = given.includes("://") ? given : `http://${given}`;
  if (address.startsWith("http://") && URL.canParse(address)) return new URL(address);
  console.warn("spanwatch goes past HTTPS_PROXY, which must be http://HOST:PORT");
}

export class TunnelAgent extends https.Agent {
  readonly #proxy: URL;
  readonly #timeout: number;

  constructor(proxy: URL, timeoutMs: number, options: https.AgentOptions) {
    super(options);
    this.#proxy = proxy;
    this.#timeout = timeoutMs;
  }

  override createConnection(options: https.RequestOptions, done: (error: Error | null, socket: Duplex) => void) {
    const { origin, username, password } = this.#proxy;
    const host = String(options.host);
    const path = `${isIPv6(host) ? `[${host}]` : host}:${options.port}`;
    const login = Buffer.from(unescape(`${username}:${password}`)).toString("base64");
    const headers = { Host: path, ...(username && { "Proxy-Authorization": `Basic ${login}` }) };
    const request = http.request(origin, { method: "CONNECT", path, headers, agent: false, timeout: this.#timeout });
    const fail = done as (error: Error) => void;
    request.on("socket", (socket) => socket.unref());
    request.on("timeout", () => request.destroy(new Error("the proxy does not answer")));
    request.on("error", fail);
    request.on("connect", ({ statusCode, statusMessage }, socket) => {
      socket.setTimeout(0);
      if (statusCode === 200) return done(null, super.createConnection({ ...options, socket } as object) as Duplex);
      socket.destroy();
      fail(new Error(`the proxy answered ${statusCode} ${statusMessage}`));
    });
    request.end();
    return undefined;
  }
}
