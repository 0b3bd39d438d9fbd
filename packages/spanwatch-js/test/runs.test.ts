import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:https";
import type { AddressInfo } from "node:net";
import { test } from "node:test";
import { context, propagation, ROOT_CONTEXT, trace } from "@opentelemetry/api";
import { connect, currentRun, type Run, RunKilled } from "spanwatch-js";
import { connected, StandIn, until, warnings } from "./stand-in.js";

const tracer = trace.getTracer("shop");

test("a span leaves at once, with its run's id, dimensions and budget", async (t) => {
  const { server, watch } = await connected(t, { token: "for-agents" });
  const options = { tenant: "租户甲", dimensions: { plan: "gold" }, budget: { usd: 0.5 } };
  const answer = await watch.run("refund", options, async (run) => {
    tracer.startSpan("look-up").end();
    await until(() => server.spans.includes("look-up"));
    for (const text of [run.runId, "租户甲", "spanwatch.dimension.plan", "spanwatch.budget.usd", "shop-agent"]) {
      assert.ok(server.spans.includes(text), text);
    }
    assert.equal(currentRun(), run);
    run.outcome = "success";
    return 42;
  });
  assert.equal(answer, 42);
  assert.equal(await watch.flush(), true);
  assert.match(server.spans, /spanwatch\.dimension\.outcome.*success/s);
  assert.deepEqual([watch.stats, server.listeners[0]?.token], [{ sent: 2, dropped: 0 }, "Bearer for-agents"]);
});

test("a kill rejects its own run, whatever the function does, and no other", async (t) => {
  const stopped: RunKilled[] = [];
  const { server, watch } = await connected(t, { onKill: (killed) => stopped.push(killed) });
  const healthy = watch.run("healthy", async (run) => (await until(() => stopped.length === 2), run.killed));
  const endings = [() => "swallowed", () => Promise.reject(new Error("wrapped"))];
  for (const ending of endings) {
    let receipt = {};
    const killed = watch.run("loop", async (run) => {
      receipt = { signal_id: await server.kill(run), trace_id: run.traceId, status: "stopped" };
      assert.throws(() => run.check(), RunKilled);
      return ending();
    });
    const message = "This request was stopped before it could finish.";
    await assert.rejects(killed, { name: "RunKilled", detector: "loop", reason: "search repeats", message });
    await watch.flush();
    assert.deepEqual(server.receipts.at(-1), receipt);
  }
  assert.equal(await healthy, false);
  assert.match(server.spans, /spanwatch\.kill\.reason.*search repeats/s);
});

test("the function's own error passes through", async (t) => {
  const { watch } = await connected(t);
  await assert.rejects(
    watch.run("refund", () => JSON.parse("{")),
    SyntaxError,
  );
});

test("each hint is given once, and what is no signal is skipped", async (t) => {
  const { server, watch } = await connected(t);
  const hints: unknown[] = [];
  const steered = watch.run("refund", async (run) => {
    server.write("data: not JSON\n\ndata: null\n\ndata: {}\n\n");
    server.signal(run, { action: "something new" });
    server.signal(run, { id: "a", action: "steer", hint: "Try another way." });
    await until(() => (hints[0] = run.hint()));
    assert.equal(run.killed, false);
    server.signal(run, { id: "a", action: "steer", hint: "Try another way." });
    await server.kill(run);
    hints.push(run.hint());
  });
  await assert.rejects(steered, RunKilled);
  assert.deepEqual([hints, server.listeners.length], [["Try another way.", undefined], 1]);
});

test("a kill for a whole trace, after a reconnection, aborts the signal", async (t) => {
  const { server, watch } = await connected(t);
  warnings(t);
  const waiting = watch.run("refund", async (run) => {
    server.listeners[0]?.response.end();
    await until(() => server.listeners.length === 2);
    server.signal(run, { run_id: "" });
    await once(run.signal, "abort");
  });
  await assert.rejects(waiting, RunKilled);
});

test("a run inside a run is a part of it, and a run after it is not", async (t) => {
  const { watch } = await connected(t);
  let inside = ROOT_CONTEXT;
  const outer = await watch.run("outer", async (run) => {
    assert.equal(await watch.run("inner", (inner) => inner), run);
    inside = context.active();
    return run;
  });
  assert.notEqual((await context.with(inside, () => watch.run("later", (run) => run))).runId, outer.runId);
});

test("a sub-agent joins its caller's run through baggage, and hears its kill", async (t) => {
  const { server, watch } = await connected(t);
  const caller = { traceId: "4bf92f3577b34da6a3ce929d0e0e4736", runId: "00f067aa0ba902b7" };
  const headers = {
    traceparent: `00-${caller.traceId}-${caller.runId}-00`,
    baggage: `spanwatch.run.id=${caller.runId},spanwatch.agent=planner`,
  };
  const called = (work: (run: Run) => unknown) =>
    context.with(propagation.extract(ROOT_CONTEXT, headers), () => watch.run("researcher", work));
  const first = called(async (run) => {
    const passedOn: Record<string, string> = {};
    propagation.inject(context.active(), passedOn);
    assert.deepEqual([run.runId, passedOn.baggage], [caller.runId, headers.baggage]);
    await until(() => server.listeners.at(-1)?.query.getAll("service").includes("planner"));
    await server.kill(run);
  });
  await assert.rejects(first, RunKilled);
  let started = false;
  await assert.rejects(
    called(() => (started = true)),
    RunKilled,
  );
  assert.equal(started, false);
});

test("spans may go to a Collector over TLS, while signals come from the server", async (t) => {
  const subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"];
  const request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", "-", ...subject];
  const pem = execFileSync("openssl", request, { stdio: "pipe" }); // the key, and then the certificate
  const paths: unknown[] = [];
  const collector = createServer({ key: pem, cert: pem }, (request, response) =>
    response.end(void paths.push(request.url)),
  );
  await once(collector.listen(0, "127.0.0.1"), "listening");
  const url = `https://127.0.0.1:${(collector.address() as AddressInfo).port}/otlp/`;
  t.after(() => watch.close().then(() => collector.close()));
  const server = await StandIn.start(t);
  const watch = connect({ service: "shop-agent", url, signals: server.url, tls: { ca: pem } });
  await watch.ready(30_000);
  await assert.rejects(
    watch.run("loop", (run) => server.kill(run)),
    RunKilled,
  );
  await watch.flush();
  assert.deepEqual([paths, server.receipts.length, server.spans], [["/otlp/v1/traces"], 1, ""]);
});

test("mistakes are named", async (t) => {
  const { watch } = await connected(t);
  assert.throws(() => connect({} as never), /name of the agent/);
  assert.throws(() => connect({ service: "a", url: "kafka://127.0.0.1:9092" }), /http:\/\/HOST:PORT/);
  assert.throws(() => connect({ service: "a", url: "http://me:secret@127.0.0.1" }), /not in the URL/);
  assert.throws(() => connect({ service: "a", token: "令牌" }), /HTTP header/);
  await assert.rejects(
    watch.run("a", { budget: { usd: -1 } }, () => {}),
    /usd must be a positive number/,
  );
  await assert.rejects(
    watch.run("a", { budget: { dollars: 1 } } as never, () => {}),
    /no dollars/,
  );
  await assert.rejects(
    watch.run("a", { plan: "gold" } as never, () => {}),
    /no option plan/,
  );
});
