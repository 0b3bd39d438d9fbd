// Reloads the page's content every few seconds, and says so whenever what it shows is not the latest.

import { morph } from "./morph.js";
import { showOutcomes } from "./outcomes.js";
import { request } from "./requests.js";
import { hidesTop, keepingInPlace, rowsAndListsOf, targets } from "./stillness.js";
import { localise } from "./times.js";

const REFRESH_MS = 2000;
const STALE_MS = 15_000; // without an answer by then, the page says that it is out of date
const REST_FACTOR = 20; // a page that is slow twice in a row waits this many times as long as it took
const LONGEST_REST_MS = 30_000;
const LIVE_MS = 6000; // a page that was fetched longer ago does not call itself live
const PARTS = ["main", "nav.sections", ".account"];

let asked = 0;
let trouble = null; // "offline" or "signed-out"
let heldBack = false;
let fetched = performance.now();

const selecting = () => !getSelection().isCollapsed;
const ordering = () => document.querySelector("dialog[open], [aria-busy]");

function showState() {
  const pause = selecting() ? "selecting" : null;
  const hold = heldBack || hidesTop() ? "held" : null;
  const state = trouble ?? pause ?? hold ?? (performance.now() - fetched > LIVE_MS ? "slow" : "live");
  for (const part of document.querySelectorAll("[data-when]")) part.hidden = !part.dataset.when.split(" ").includes(state);
}

// Recordings are read once: the server leaves empty the panels that we say we hold.
const panels = (page) => new Map([...page.querySelectorAll("[data-panel]")].map((node) => [node.dataset.panel, node]));

async function freshPage() {
  const held = panels(document);
  const headers = { "Spanwatch-Panels-Held": [...held.keys()].join(" ") };
  const response = await request(location.pathname + location.search, { headers }, STALE_MS).catch(() => null);
  const page = new DOMParser().parseFromString(response?.text ?? "", "text/html");
  if (!page.querySelector("body.console")) {
    trouble = [401, 403].includes(response?.status) ? "signed-out" : "offline";
    return null;
  }
  trouble = null;
  localise(page);
  for (const [key, node] of panels(page)) if (held.has(key)) node.replaceWith(held.get(key).cloneNode(true));
  return page;
}

function show(page, aimedAt) {
  const still = [...rowsAndListsOf(aimedAt), ...document.querySelectorAll("[data-acted]")];
  keepingInPlace(aimedAt, () => {
    heldBack = PARTS.map((part) => morph(document.querySelector(part), page.querySelector(part), still)).includes(true);
    showOutcomes();
  });
  document.title = page.title;
}

async function load(aimedAt) {
  const ticket = ++asked;
  const page = await freshPage();
  if (trouble === "signed-out") clear();
  if (page) fetched = performance.now();
  if (page && ticket === asked && !selecting() && !ordering()) show(page, aimedAt());
  showState();
}

// Whoever comes to this screen next must not see what the last person could.
function clear() {
  for (const part of document.querySelectorAll("main, .account")) part.replaceChildren();
  for (const count of document.querySelectorAll("nav.sections .tag")) count.remove();
  document.querySelector("[name=q]").value = "";
  document.title = "Signed out · spanwatch";
}

export const refresh = () => load(targets);
export const showLatest = () => load(() => []);

async function stayLive(tookBefore = 0) {
  const began = performance.now();
  if (!document.hidden && !selecting()) await refresh();
  const took = performance.now() - began;
  const rest = trouble ? 0 : Math.min(REST_FACTOR * Math.min(took, tookBefore), LONGEST_REST_MS);
  setTimeout(stayLive, Math.max(REFRESH_MS, rest), took);
}

new BroadcastChannel("spanwatch-sign-in").onmessage = refresh; // hidden tabs too
document.addEventListener("selectionchange", showState);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
for (const button of document.querySelectorAll("[data-show-latest]")) {
  button.addEventListener("click", () => {
    getSelection().removeAllRanges();
    showLatest();
  });
}
setInterval(showState, REFRESH_MS / 2);
setTimeout(stayLive, REFRESH_MS);
