// The dialog that asks for what an order needs.

import { Problem, post } from "./requests.js";

const PREVIEW_MS = 250;

export const dialog = document.querySelector("dialog");
export const form = dialog.querySelector("form");
const [problem, preview, submit] = [".problem", ".preview", "[type=submit]"].map((part) => form.querySelector(part));

let asks = [];
let previewTimer;

export function ask(name, shown) {
  const group = form.querySelector(`[data-field=${name}]`);
  group.hidden = group.disabled = !shown;
}

// An operator's token may have a name, so the question of who is asking waits until there is one.
export function askWho(account, needsToken = !("mayOrder" in account.dataset)) {
  ask("token", needsToken);
  ask("author", asks.includes("author") && !needsToken && !account.dataset.name);
}

export function prepare(button) {
  const { ask: wanted, title, note, match } = button.dataset;
  asks = wanted.split(" ");
  for (const name of ["match", "seconds", "reason"]) ask(name, asks.includes(name));
  askWho(document.querySelector(".account"));
  form.querySelector("h2").textContent = title;
  form.querySelector(".note").textContent = note;
  submit.textContent = button.innerText.trim();
  submit.className = button.matches(".danger") ? "danger solid" : "solid";
  problem.textContent = form.reason.value = form.token.value = "";
  const lines = Object.entries(JSON.parse(match)).flatMap(([label, values]) => [values].flat().map((one) => `${label}=${one}`));
  form.match.value = lines.join("\n");
  form.author.value = localStorage.author ?? "";
  showPreview();
}

export function showProblem(text) {
  problem.textContent = text;
  if (!dialog.open) dialog.showModal();
}

export function answers() {
  const fields = {};
  if (asks.includes("author")) fields.author = localStorage.author = form.author.value.trim();
  if (asks.includes("reason")) fields.reason = form.reason.value;
  if (asks.includes("seconds")) fields.seconds = Number(form.seconds.value);
  if (asks.includes("match")) fields.match = match();
  return fields;
}

// Several lines with one label match any of their values.
function match() {
  const values = new Map();
  for (const line of form.match.value.split("\n").filter((line) => line.trim())) {
    const [, label, value] = line.match(/^([^=＝]+)[=＝](.*)$/)?.map((part) => part.trim()) ?? [];
    if (!label) throw new Problem("Each line should be LABEL=VALUE, such as agent=shop-agent.");
    values.set(label, [...(values.get(label) ?? []), value]);
  }
  return Object.fromEntries([...values].map(([label, all]) => [label, all.length > 1 ? all : all[0]]));
}

async function showPreview() {
  const typed = form.match.value;
  let [text, tone] = ["", "info"];
  try {
    if (asks.includes("match") && typed.trim()) text = (await post(form.dataset.preview, { match: match() })).summary;
  } catch (error) {
    [text, tone] = [error.message, "warn"];
  }
  if (typed === form.match.value) Object.assign(preview, { textContent: text, className: `preview ${tone}` });
}

form.match.addEventListener("input", () => {
  clearTimeout(previewTimer);
  previewTimer = setTimeout(showPreview, PREVIEW_MS);
});
form.querySelector("[data-close]").addEventListener("click", () => dialog.close());
