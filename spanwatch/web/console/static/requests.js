// Talks to the server, and puts each failure into words that say what to do.

const PATIENCE_MS = 60_000;
const LONGEST_REASON = 400;

export class Problem extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

let clockAhead = 0;

// In seconds, by the server's clock, which this computer's may not agree with.
export const serverNow = () => (Date.now() - clockAhead) / 1000;

export async function request(path, options, patience = PATIENCE_MS) {
  try {
    // fetch refuses a URL with a password in it, which a relative one inherits.
    const response = await fetch(location.origin + path, { ...options, signal: AbortSignal.timeout(patience) });
    clockAhead = Date.now() - Date.parse(response.headers.get("Date")) || 0;
    const type = response.headers.get("Content-Type") ?? "";
    return { ok: response.ok, status: response.status, type, text: await response.text() };
  } catch {
    throw new Problem("spanwatch did not answer, so this may not have been done. Check your connection, and try again.");
  }
}

export async function post(path, fields, headers) {
  const options = { method: "POST", headers: { "Content-Type": "application/json", ...headers } };
  const response = await request(path, { ...options, body: JSON.stringify(fields) });
  if (!response.ok) throw new Problem(explain(response), response.status);
  return response.type.includes("json") ? JSON.parse(response.text) : {};
}

// Returns the page that signing in leads to.
export async function signIn(path, token) {
  const response = await request(path, { method: "POST", body: new URLSearchParams({ token }) });
  const page = new DOMParser().parseFromString(response.text, "text/html");
  if (response.ok) return page;
  throw new Problem(page.querySelector(".door .problem")?.textContent ?? explain(response), response.status);
}

// Our own errors are plain text, and name their cause. Anything else comes from a proxy or a crash.
function explain({ status, type, text }) {
  const cause = type.startsWith("text/plain") ? sentence(text) : "";
  if (status === 401) return "You are no longer signed in. Enter an operator's token to go on.";
  if (status === 503 && cause) return `${cause} Try again in a moment.`;
  if (status < 500 && cause) return cause;
  return `The server could not do this (error ${status}). Try again in a moment, and if it goes on, look at its log.`;
}

function sentence(text) {
  const words = text.trim().slice(0, LONGEST_REASON);
  return words.charAt(0).toUpperCase() + words.slice(1) + (/[.?]$/.test(words) ? "" : ".");
}
