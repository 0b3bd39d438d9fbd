import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { buffer } from "node:stream/consumers";
import { test, type TestContext } from "node:test";
import { context, propagation, ROOT_CONTEXT, trace } from "@opentelemetry/api";
import { connect, RunKilled } from "spanwatch-js";
import { WebSocketServer } from "ws";
import { until, warnings } from "./stand-in.js";

/** A server with a stream. It acknowledges only when it is asked, and has a kill for each id in `killed`. */
async function streaming(t: TestContext) {
  const seen = { held: new Set<string>(), killed: new Set<string>(), streamed: "", posted: "", receipts: 0 };
  const server = createServer(async (request, response) => {
    seen.posted += (await buffer(request)).toString();
    response.end();
  });
  const sockets = new WebSocketServer({ server }).on("connection", (socket) => {
    let received = 0;
    seen.held.clear();
    socket.send(JSON.stringify({ refusals: { lease: { type: "lease", expires: Date.now() / 1000 + 60 } } }));
    socket.on("message", (data, isBinary) => {
      received += 1;
      if (isBinary) return void (seen.streamed += data);
      const { hold = [], release = [], receipts = [], ack } = JSON.parse(data.toString());
      for (const id of release) seen.held.delete(id);
      for (const id of hold) {
        seen.held.add(id);
        const kill = { id, action: "kill", trace_id: "", run_id: id, expires: Date.now() / 1000 + 60 };
        if (seen.killed.has(id)) socket.send(JSON.stringify({ signals: [kill] }));
      }
      seen.receipts += receipts.length;
      if (ack) socket.send(JSON.stringify({ ack: received }));
    });
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const watch = connect({ service: "shop-agent", url: `http://127.0.0.1:${(server.address() as AddressInfo).port}` });
  t.after(async () => {
    await watch.close();
    server.close().closeAllConnections();
  });
  await watch.ready(30_000);
  const hangUp = () => sockets.clients.forEach((socket) => socket.terminate());
  const goSilent = () => sockets.clients.forEach((socket) => socket.removeAllListeners("message"));
  return { seen, watch, hangUp, goSilent };
}

const call = (name: string) => trace.getTracer("shop").startSpan(name).end();

test("it holds a run on each connection while that lasts, and sends again what was not acknowledged", async (t) => {
  warnings(t);
  const { seen, watch, hangUp } = await streaming(t);
  await watch.run("answer", async (run) => {
    call("first-call");
    assert.ok(await watch.flush());
    assert.deepEqual(seen.held, new Set([run.traceId, run.runId]));
    call("second-call");
    await until(() => seen.streamed.includes("second-call"));
    assert.deepEqual(watch.stats, { sent: 1, dropped: 0 });
    seen.held.clear();
    hangUp();
    await until(() => watch.stats.sent === 2 && seen.held.has(run.runId));
    assert.ok(seen.posted.includes("second-call") && !seen.posted.includes("first-call"));
  });
  assert.ok(await watch.flush());
  assert.equal(seen.held.size, 0);
});

test("a sub-agent hears of a kill that came before it, and sends the receipt on the stream", async (t) => {
  const { seen, watch } = await streaming(t);
  const runId = "6".repeat(16);
  seen.killed.add(runId);
  const caller = propagation.extract(ROOT_CONTEXT, {
    traceparent: `00-${"5".repeat(32)}-${runId}-01`,
    baggage: `spanwatch.run.id=${runId},spanwatch.agent=other`,
  });
  await assert.rejects(
    context.with(caller, () => watch.run("researcher", (run) => until(() => run.killed))),
    RunKilled,
  );
  assert.ok(await watch.flush());
  assert.ok(seen.receipts > 0);
  assert.equal(seen.posted, "");
});

test("a flush gets past a stream that has died unnoticed", async (t) => {
  warnings(t);
  const { seen, watch, goSilent } = await streaming(t);
  goSilent();
  call("after-the-thaw");
  assert.ok(await watch.flush());
  assert.ok(seen.posted.includes("after-the-thaw"));
});
