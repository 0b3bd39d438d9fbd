// Reloads the page's content every few seconds, and says so whenever what it shows is not the latest.

import { morph } from "./morph.js";
import { showOutcomes } from "./outcomes.js";
import { request } from "./requests.js";
import { hidesTop, keepingInPlace, rowsAndListsOf, targets } from "./stillness.js";
import { localise } from "./times.js";

const REFRESH_MS = 2000;
const STALE_MS = 15_000; // without an answer by then, the page says that it is out of date
const REST_FACTOR = 20; // a slow page waits this many times as long as it took
const PARTS = ["main", "nav.sections", ".account"];

let asked = 0;
let trouble = null; // "offline" or "signed-out"
let heldBack = false;

const selecting = () => !getSelection().isCollapsed;
const ordering = () => document.querySelector("dialog[open], [aria-busy]");

function showState() {
  const pause = selecting() ? "selecting" : null;
  const hold = heldBack || hidesTop() ? "held" : null;
  const state = trouble ?? pause ?? hold ?? "live";
  for (const part of document.querySelectorAll("[data-when]")) part.hidden = !part.dataset.when.split(" ").includes(state);
}

// Recordings are read once, since each reading is audited: the server leaves empty the panels that we say we hold.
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
  if (page && ticket === asked && !selecting() && !ordering()) show(page, aimedAt());
  showState();
}

export const refresh = () => load(targets);
export const showLatest = () => load(() => []);

async function stayLive() {
  const began = performance.now();
  if (!document.hidden && !selecting()) await refresh();
  const rest = trouble ? 0 : REST_FACTOR * (performance.now() - began);
  setTimeout(stayLive, Math.max(REFRESH_MS, rest));
}

document.addEventListener("selectionchange", showState);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
for (const button of document.querySelectorAll("[data-show-latest]")) {
  button.addEventListener("click", () => {
    getSelection().removeAllRanges();
    showLatest();
  });
}
setTimeout(stayLive, REFRESH_MS);
