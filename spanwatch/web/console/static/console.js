// Keeps the page live, and sends its buttons' orders to the API. Reading needs none of this.

const REFRESH_MS = 2000;
let asked = 0;
let aimedAt = -Infinity; // rows hold still while the pointer is moving onto a button

// Changes only what differs, so that scrolling, focus and open sections survive.
function morph(old, fresh) {
  if (old.isEqualNode(fresh) || old.nodeName === "FORM" && fresh.nodeName === "FORM") return;
  if (old.nodeName !== fresh.nodeName || old.nodeType !== Node.ELEMENT_NODE) return old.replaceWith(fresh);
  // A button that comes to stand for another run must not inherit a press that began on this one.
  if (old.nodeName === "BUTTON") return old.replaceWith(fresh);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open") continue;
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  freshes.forEach((node, at) => (olds[at] ? morph(olds[at], node) : old.append(node)));
  olds.slice(freshes.length).forEach((node) => node.remove());
}

// fetch refuses a URL with a password in it, which a relative one inherits.
const absolute = (path) => location.origin + path;

// Recordings are read once, since each reading is audited: the server leaves empty the panels that we say we hold.
const panels = (page) => new Map([...page.querySelectorAll("[data-panel]")].map((node) => [node.dataset.panel, node]));

async function refresh() {
  const ticket = ++asked;
  try {
    const held = panels(document);
    const headers = { "Spanwatch-Panels-Held": [...held.keys()].join(" ") };
    const response = await fetch(absolute(location.pathname + location.search), { headers, signal: AbortSignal.timeout(15000) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!page.querySelector("main")) throw new Error(response.statusText);
    if (ticket === asked) {
      for (const [key, node] of panels(page)) if (held.has(key)) node.replaceWith(held.get(key).cloneNode(true));
      for (const part of ["main", "nav.sections"]) morph(document.querySelector(part), page.querySelector(part));
      document.title = page.title;
    }
    document.body.classList.remove("offline");
  } catch {
    document.body.classList.add("offline");
  }
}

async function stayLive() {
  const began = performance.now();
  const aiming = began - aimedAt < REFRESH_MS;
  if (!document.hidden && !aiming && getSelection().isCollapsed) await refresh();
  setTimeout(stayLive, Math.max(REFRESH_MS, 20 * (performance.now() - began)));
}

const dialog = document.querySelector("dialog");
const form = dialog.querySelector("form");
const problem = form.querySelector(".problem");
let order;

function show(name, shown) {
  const group = form.querySelector(`[data-field=${name}]`);
  group.hidden = group.disabled = !shown;
}

function body() {
  const given = Object.fromEntries(new FormData(form));
  const fields = JSON.parse(order.body ?? "{}");
  const asks = order.ask.split(" ");
  if (asks.includes("author")) fields.author = localStorage.author = given.author;
  if (asks.includes("reason")) fields.reason = given.reason;
  if (asks.includes("seconds")) fields.seconds = Number(given.seconds);
  if (asks.includes("match")) {
    const pairs = given.match.split("\n").filter((line) => line.trim()).map((line) => line.match(/^([^=]+)=(.*)$/));
    if (pairs.includes(null)) throw new Error("Each line should be LABEL=VALUE, such as agent=shop-agent.");
    fields.match = Object.fromEntries(pairs.map(([, label, value]) => [label.trim(), value.trim()]));
  }
  return JSON.stringify(fields);
}

async function send() {
  const submit = form.querySelector("[type=submit]");
  submit.disabled = true;
  try {
    const headers = { "Content-Type": "application/json" };
    if (form.token.value) headers.Authorization = `Bearer ${form.token.value}`;
    const response = await fetch(absolute(order.post), { method: "POST", headers, body: body() });
    if ([401, 403].includes(response.status)) show("token", true);
    if (!response.ok) throw new Error((await response.text()).slice(0, 300) || response.statusText);
    dialog.close();
    await refresh();
    setTimeout(refresh, 600);
  } catch (error) {
    problem.textContent = error.message;
    if (!dialog.open) dialog.showModal();
  } finally {
    submit.disabled = false;
  }
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("[data-close]")) dialog.close();
  if (target.closest("[data-theme-switch]")) {
    const dark = getComputedStyle(document.documentElement).getPropertyValue("--is-dark").trim() === "1";
    document.documentElement.dataset.theme = localStorage.theme = dark ? "light" : "dark";
  }
  const button = target.closest("button[data-post]");
  if (!button) return;
  order = { ...button.dataset };
  const asks = order.ask.split(" ");
  for (const name of ["match", "seconds", "reason", "author"]) show(name, asks.includes(name));
  form.querySelector("h2").textContent = order.title;
  form.querySelector(".note").textContent = order.note ?? "";
  Object.assign(form.querySelector("[type=submit]"), {
    textContent: button.textContent.trim(),
    className: button.classList.contains("danger") ? "danger solid" : "solid",
  });
  problem.textContent = form.reason.value = "";
  form.match.value = Object.entries(JSON.parse(order.match ?? "{}")).map((pair) => pair.join("=")).join("\n");
  form.author.value = localStorage.author ?? "";
  if (form.checkValidity()) send();
  else dialog.showModal();
});

document.addEventListener("pointermove", ({ target }) => {
  if (target.closest?.("main button[data-post]")) aimedAt = performance.now();
});

document.addEventListener("change", ({ target }) => target.closest("form.filters")?.requestSubmit());

form.addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
document.querySelector("nav.sections [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
setTimeout(stayLive, REFRESH_MS);
