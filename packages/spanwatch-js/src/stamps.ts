/** The `spanwatch.*` attributes, which tie a span to its run. */

export const RUN_ID = "spanwatch.run.id";
export const AGENT = "spanwatch.agent";
export const KILLED = "spanwatch.killed";
export const KILL_REASON = "spanwatch.kill.reason";
export const REFUSAL = "spanwatch.refusal.cause";
export const REFUSAL_REASON = "spanwatch.refusal.reason";
export const DIMENSION_PREFIX = "spanwatch.dimension.";
const BUDGET_PREFIX = "spanwatch.budget.";
const UNITS = ["usd", "tokens", "steps", "seconds"];
const LONGEST_LABEL = 200;

export type Stamps = Record<string, string | number | boolean>;
type Label = string | number | bigint | null | undefined;

/** The server kills the run once it passes any of these. A step is a model call or a tool call. */
export interface Budget {
  usd?: number;
  tokens?: number;
  steps?: number;
  seconds?: number;
}

export interface RunOptions {
  session?: Label;
  user?: Label;
  tenant?: Label;
  /** Any other labels for reports, budgets and policies. */
  dimensions?: Record<string, Label>;
  budget?: Budget;
}

/** One short, printable line, exactly as the server reads it: a digest of anything else would match nothing. */
export function label(text: string): string {
  const characters = Array.from(text.slice(0, 2 * LONGEST_LABEL)).slice(0, LONGEST_LABEL);
  return characters
    .join("")
    .replace(/[\p{C}\p{Z}]/gu, " ")
    .trim();
}

export function dimensionStamps({ session, user, tenant, dimensions, budget, ...others }: RunOptions): Stamps {
  for (const name of Object.keys(others)) {
    throw new TypeError(`a run has no option ${name}; put other labels under dimensions`);
  }
  const stamps: Stamps = {};
  for (const [name, value] of [...Object.entries(dimensions ?? {}), ...Object.entries({ session, user, tenant })]) {
    const text = label(String(value ?? ""));
    if (text) stamps[DIMENSION_PREFIX + name] = text;
  }
  return stamps;
}

export function budgetStamps(budget: Budget = {}): Stamps {
  const stamps: Stamps = {};
  for (const [unit, limit] of Object.entries(budget)) {
    if (!UNITS.includes(unit)) throw new TypeError(`a budget has ${UNITS.join(", ")}, and no ${unit}`);
    if (limit === undefined) continue;
    if (!(Number.isFinite(limit) && limit > 0)) {
      throw new RangeError(`a budget's ${unit} must be a positive number, not ${limit}`);
    }
    stamps[BUDGET_PREFIX + unit] = limit;
  }
  return stamps;
}

export function dimensionsOf(attributes: Record<string, unknown>): Record<string, string> {
  const stamped = Object.entries(attributes).filter(([key]) => key.startsWith(DIMENSION_PREFIX));
  return Object.fromEntries(stamped.map(([key, value]) => [key.slice(DIMENSION_PREFIX.length), String(value)]));
}
