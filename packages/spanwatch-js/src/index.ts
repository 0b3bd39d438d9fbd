/** What runs inside a Node.js agent: it sends spans to spanwatch, and stops a run when told to. */

export { spanProcessor } from "./processor.js";
export { currentRun, type Run } from "./run.js";
export { RunKilled } from "./signals.js";
export type { Budget, RunOptions } from "./stamps.js";
export { connect, type ConnectOptions, type Watch } from "./watch.js";
