import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { once } from "node:events";
import { type AddressInfo, createServer } from "node:net";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { ROOT_CONTEXT, trace } from "@opentelemetry/api";
import { BasicTracerProvider as Version1 } from "opentelemetry-sdk-1";
import { connect, spanProcessor } from "spanwatch-js";
import { proxyFor } from "../src/proxy.js";
import { connected, listen, StandIn, until, warnings } from "./stand-in.js";

/** Runs a program that never closes its watch. It fails if the program does not end by itself. */
function program(url: string, setUp = "") {
  const code = `
    import { connect, spanProcessor } from "spanwatch-js";
    import { NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
    ${setUp}
    const watch = connect({ service: "shop-agent", url: "${url}" });
    console.log(await watch.run("short-lived", () => "done"));`;
  return promisify(execFile)(process.execPath, ["--input-type=module", "-e", code], { timeout: 25_000 });
}

async function closedPort(): Promise<string> {
  const server = createServer();
  await once(server.listen(0, "127.0.0.1"), "listening");
  const { port } = server.address() as AddressInfo;
  await once(server.close(), "close");
  return `http://127.0.0.1:${port}`;
}

test("a program ends by itself, and its last span has been sent", async (t) => {
  const server = await StandIn.start(t);
  assert.deepEqual({ ...(await program(server.url)) }, { stdout: "done\n", stderr: "" });
  assert.match(server.spans, /short-lived/);
});

test("with no server it ends too, after one warning", async () => {
  const { stdout, stderr } = await program(await closedPort());
  assert.equal(stdout, "done\n");
  assert.match(stderr, /^spanwatch at \S+ is unavailable \(connect ECONNREFUSED .*\n$/);
});

test("a server that never answers holds up neither the run nor the exit", async (t) => {
  assert.equal((await program(await listen(t, () => {}))).stdout, "done\n");
});

test("the user's own provider works with our processor, and without it the library says so", async (t) => {
  const server = await StandIn.start(t);
  assert.match((await program(server.url, "new NodeTracerProvider().register();")).stderr, /add its spanProcessor/);
  const { stderr } = await program(
    server.url,
    "new NodeTracerProvider({ spanProcessors: [spanProcessor] }).register();",
  );
  assert.deepEqual([stderr, server.spans.includes("short-lived")], ["", true]);
});

test("with HTTP instrumented, the library's own requests make no spans", async (t) => {
  const server = await StandIn.start(t);
  await program(
    server.url,
    `import { HttpInstrumentation } from "@opentelemetry/instrumentation-http";
    import { createRequire } from "node:module";
    new HttpInstrumentation();
    const http = createRequire(import.meta.url)("http");
    setImmediate(() => http.get("${server.url}/theirs", (response) => response.resume()));`,
  );
  assert.match(server.spans, /\/theirs/);
  assert.doesNotMatch(server.spans, /\/v1\//);
});

test("spans wait for a busy server, and those that it rejects are dropped", async (t) => {
  const { server, watch } = await connected(t);
  const said = warnings(t);
  server.answers.push(503, 429, 400);
  await watch.run("rejected", () => {});
  await until(() => watch.stats.dropped);
  server.answers.push(503);
  await watch.run("accepted", () => {});
  await until(() => watch.stats.sent);
  assert.deepEqual([server.spans.includes("rejected"), server.spans.includes("accepted")], [false, true]);
  assert.equal(said().filter((warning) => warning.includes("unavailable")).length, 2);
});

test("an outage keeps only the latest 16 MiB", async (t) => {
  warnings(t);
  const watch = connect({ service: "shop-agent", url: await closedPort() });
  const prompt = "x".repeat(1 << 20);
  for (let count = 0; count < 20; count++) trace.getTracer("shop").startSpan("chat", { attributes: { prompt } }).end();
  assert.deepEqual([await watch.flush(), await watch.ready(), watch.stats], [false, false, { sent: 0, dropped: 5 }]);
  await watch.close();
});

test("a flush gets past a kept connection that has died unnoticed", async (t) => {
  const known = new Set<unknown>();
  const url = await listen(t, (request, response) => {
    if (request.method !== "POST") return void response.writeHead(404, { Connection: "close" }).end();
    if (!known.has(request.socket)) response.end();
    known.add(request.socket);
  });
  warnings(t);
  const watch = connect({ service: "shop-agent", url });
  t.after(() => watch.close());
  for (const pause of [0, 1_100]) {
    await sleep(pause);
    await watch.run("answer", () => "done");
    assert.ok(await watch.flush(9_000));
  }
});

test("a provider of OpenTelemetry 1.x works, and its spans keep their parents", async (t) => {
  const server = await StandIn.start(t);
  const provider = new Version1({ spanProcessors: [spanProcessor] });
  const watch = connect({ service: "shop-agent", url: server.url });
  const parent = provider.getTracer("old-scope").startSpan("parent");
  provider.getTracer("old-scope").startSpan("child", {}, trace.setSpan(ROOT_CONTEXT, parent)).end();
  await watch.close();
  assert.deepEqual(watch.stats, { sent: 1, dropped: 0 });
  assert.match(server.spans, /old-scope/);
  assert.ok(server.bytes.includes(Buffer.from(parent.spanContext().spanId, "hex")));
});

test("a proxy that hangs keeps no program alive", async (t) => {
  const silent = createServer((socket) => socket.unref());
  await once(silent.listen(0, "127.0.0.1"), "listening");
  t.after(() => silent.close());
  const proxy = `127.0.0.1:${(silent.address() as AddressInfo).port}`;
  const setUp = `Object.assign(process.env, { https_proxy: "${proxy}", no_proxy: "" });`;
  assert.equal((await program((await closedPort()).replace("http", "https"), setUp)).stdout, "done\n");
});

test("NO_PROXY names hosts and domains, and plain HTTP takes no proxy", (t) => {
  t.after(() => delete process.env.https_proxy);
  Object.assign(process.env, { https_proxy: "proxy.test:3128", no_proxy: ".inside.test, one.test:444" });
  const urls = ["https://a.inside.test", "https://one.test:444", "http://far.test", "https://notinside.test"];
  const proxies = urls.map((url) => proxyFor(new URL(url))?.host);
  assert.deepEqual(proxies, [undefined, undefined, undefined, "proxy.test:3128"]);
});
