import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { connect } from "spanwatch-js";
import { digest, RefusalList } from "../src/refusals.js";
import { label } from "../src/stamps.js";
import { StandIn, until } from "./stand-in.js";

// Python's tests read the same file.
const vectors = JSON.parse(readFileSync("test/refusals.json", "utf8"));

test("digests are those of the server", () => {
  for (const each of vectors.digests) assert.equal(digest(each.dimension, label(each.value)), each.digest, each.value);
});

for (const { name, changes, runs } of vectors.cases) {
  test(name, (t) => {
    t.mock.method(Date, "now", () => 3e12); // decades from the server's clock
    const list = new RefusalList();
    for (const change of [vectors.list, ...changes]) list.update(change);
    for (const run of runs) {
      assert.equal(
        list.refusal(run.agent, run.dimensions, vectors.trace_id)?.cause ?? null,
        run.cause,
        JSON.stringify(run),
      );
    }
  });
}

test("the first run of a new process is refused, until the refusal is lifted", async (t) => {
  t.after(() => watch.close());
  const server = await StandIn.start(t);
  const acme = digest("tenant", "acme");
  const spent = { type: "spent", budget: "daily tenant", reason: "It is spent." };
  server.refusals = { policy: vectors.list.policy, [acme]: spent };
  const watch = connect({ service: "shop-agent", url: server.url, waitMs: 30_000 });
  const started: string[] = [];
  const attempt = (tenant: string) => watch.run("answer", { tenant }, () => started.push(tenant));

  const message = "This request was stopped because a usage limit was reached.";
  await assert.rejects(attempt("acme"), { name: "RunKilled", detector: "budget", reason: "It is spent.", message });
  await attempt("globex");
  assert.deepEqual(started, ["globex"]);
  await until(() => /spanwatch\.refusal\.cause.*budget\/daily tenant/s.test(server.spans));

  await watch.run("until the change has come", async (run) => {
    server.change({ [acme]: null });
    server.signal(run, { action: "steer", hint: "It has." });
    await until(() => run.hint());
  });
  await attempt("acme");
  await watch.flush();
  assert.deepEqual([started, server.receipts.map((receipt) => receipt.status)], [["globex", "acme"], ["steered"]]);
});

test("no run waits for a list from an older server", { timeout: 30_000 }, async (t) => {
  t.after(() => watch.close());
  const server = await StandIn.start(t);
  server.refusals = undefined;
  const watch = connect({ service: "shop-agent", url: server.url, waitMs: 3_600_000 });
  assert.equal(await watch.run("answer", () => "done"), "done");
});
