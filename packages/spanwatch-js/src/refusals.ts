/** This process's copy of the refusal list. It follows the same rules, and the same test vectors, as Python's. */

import { createHash } from "node:crypto";
import { label } from "./stamps.js";

const LEASE_SECONDS = 60;

interface Condition {
  dimension: string;
  digest: string;
  ends?: [number, number];
}

type Spent = { type: "spent"; budget: string; reason: string; expires?: number };
type KillOrder = { type: "kill"; match: Condition[]; time: number; reason: string; expires: number };
type Hold = { type: "hold"; match: Condition[]; time: number; verb: "spare" | "pause" };
type Policy = { type: "policy"; rules: { match: Condition[]; kills: boolean }[] };
type Lease = { type: "lease"; expires: number; ttl?: number };
export type Entry = Spent | KillOrder | Hold | Policy | Lease;

/** A run's dimensions, with its agent and its trace. */
type Facts = Map<string, string>;

/** Why a run may not start. */
export interface Refusal {
  cause: string;
  reason: string;
}

export function digest(dimension: string, value: string): string {
  return createHash("sha256").update(`${dimension}\0${value}`).digest("hex").slice(0, 32);
}

/** When in doubt it refuses nothing: the server can still kill. */
export class RefusalList {
  /** `heard` is our time of day, which also counts the time that we were frozen. `serverTime` is of that moment. */
  lease: { heard: number; ttl: number; serverTime: number } | undefined;
  readonly #spent = new Map<string, Spent>();
  /** By the digest of their first condition, and their id. */
  readonly #orders = new Map<string, Map<string, KillOrder>>();
  readonly #orderDigests = new Map<string, string>();
  readonly #holds = new Map<string, Hold>();
  /** Any of these might exempt a run. */
  readonly #unreadable = new Set<string>();
  #rules: Policy["rules"] = [];

  update(changes: Record<string, Entry | null>): void {
    for (const [id, entry] of Object.entries(changes)) {
      this.#remove(id);
      if (entry) this.#add(id, entry);
    }
  }

  #add(id: string, entry: Entry): void {
    if (entry.type === "spent") {
      this.#spent.set(id, entry);
    } else if (entry.type === "kill" && entry.match[0]) {
      const first = entry.match[0].digest;
      this.#orderDigests.set(id, first);
      this.#orders.set(first, (this.#orders.get(first) ?? new Map()).set(id, entry));
    } else if (entry.type === "hold") {
      this.#holds.set(id, entry);
    } else if (entry.type === "policy") {
      this.#rules = entry.rules;
    } else if (entry.type === "lease") {
      const ttl = entry.ttl ?? LEASE_SECONDS;
      this.lease = { heard: Date.now() / 1000, ttl, serverTime: entry.expires - ttl };
    } else {
      this.#unreadable.add(id);
    }
  }

  #remove(id: string): void {
    for (const table of [this.#spent, this.#holds, this.#unreadable]) table.delete(id);
    const first = this.#orderDigests.get(id);
    if (first) {
      this.#orderDigests.delete(id);
      this.#orders.get(first)?.delete(id);
      if (!this.#orders.get(first)?.size) this.#orders.delete(first);
    }
    if (id === "policy") this.#rules = [];
    if (id === "lease") this.lease = undefined;
  }

  refusal(agent: string, dimensions: Record<string, string>, traceId: string): Refusal | undefined {
    if (!(this.#spent.size || this.#orders.size) || this.#unreadable.size || !this.lease) return;
    const elapsed = Date.now() / 1000 - this.lease.heard;
    if (elapsed < 0 || elapsed >= this.lease.ttl) return;
    const now = this.lease.serverTime + elapsed;
    const given = Object.entries(dimensions).map(([name, value]) => [name, label(value)] as const);
    const facts: Facts = new Map(given.filter(([, value]) => value)).set(":agent", label(agent)).set(":all", "");
    const digests = Array.from(facts, ([name, value]) => digest(name, value));
    facts.set(":trace", traceId);
    return this.#byOrder(facts, digests, now) ?? this.#byBudget(facts, digests, now);
  }

  #byOrder(facts: Facts, digests: string[], now: number): Refusal | undefined {
    for (const [id, order] of digests.flatMap((each) => [...(this.#orders.get(each) ?? [])])) {
      if (now < order.expires && matches(order.match, facts)) {
        const spared = this.#holdsOn(facts).some((hold) => hold.verb === "spare" && hold.time > order.time);
        if (!spared) return { cause: `operator/${id}`, reason: order.reason };
      }
    }
  }

  #byBudget(facts: Facts, digests: string[], now: number): Refusal | undefined {
    const spent = digests.map((each) => this.#spent.get(each)).find((it) => it && now < (it.expires ?? Infinity));
    if (spent && !this.#holdsOn(facts).length && this.#policyKills(facts)) {
      return { cause: `budget/${spent.budget}`, reason: spent.reason };
    }
  }

  #holdsOn(facts: Facts): Hold[] {
    return [...this.#holds.values()].filter((hold) => mayMatch(hold.match, facts));
  }

  #policyKills(facts: Facts): boolean {
    const deciding = this.#rules.find(({ match, kills }) => (kills ? matches(match, facts) : mayMatch(match, facts)));
    return deciding?.kills ?? false;
  }
}

function matches(conditions: Condition[], facts: Facts): boolean {
  return conditions.every((each) => facts.has(each.dimension)) && mayMatch(conditions, facts);
}

/** A dimension that the run starts without may still come on its spans, as a framework's session id does. */
function mayMatch(conditions: Condition[], facts: Facts): boolean {
  return conditions.every((each) => {
    const value = facts.get(each.dimension);
    return value === undefined || holds(each, value);
  });
}

function holds(condition: Condition, value: string): boolean {
  if (condition.ends) {
    const [start, end] = condition.ends;
    const characters = Array.from(value);
    if (characters.length < start + end) return false;
    value = [...characters.slice(0, start), "*", ...characters.slice(characters.length - end)].join("");
  }
  return digest(condition.dimension, value) === condition.digest;
}
