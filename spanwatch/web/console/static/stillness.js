// Knows what the user may be about to press, and keeps it where it is on the screen.

import { LIST, ROW } from "./morph.js";

const TOUCH_MS = 10_000; // a finger gives no warning, so after a touch all lists on the screen wait this long
const root = document.documentElement;

let mouse = null;
let byTouch = matchMedia("(hover: none)").matches;
let touchedAt = 0;
let gapAbove = 0; // stands in for what has vanished above, when there is nothing left to scroll
let scrolledTo = null; // where we have scrolled a page that was at its top

for (const kind of ["pointerover", "pointermove", "pointerdown"]) {
  addEventListener(kind, ({ pointerType, clientX, clientY }) => {
    byTouch = pointerType === "touch";
    mouse = byTouch ? null : [clientX, clientY];
    touchedAt = performance.now();
  });
}
root.addEventListener("pointerleave", () => (mouse = null));

const all = (selector) => [...document.querySelectorAll(`main :is(${selector})`)];
const top = (element) => element.getBoundingClientRect().top;
const onScreen = (element) => top(element) < innerHeight && element.getBoundingClientRect().bottom > 0;

// The likeliest come first.
export function targets() {
  const found = [mouse && document.elementFromPoint(...mouse), ...all(":focus-visible").filter(onScreen)];
  if (byTouch) {
    const justTouched = performance.now() - touchedAt < TOUCH_MS;
    found.push(...all("button[data-post]").filter(onScreen), ...(justTouched ? all(ROW).filter(onScreen) : []));
  }
  return found.map((element) => element?.closest(`main :is(a, button, ${ROW})`)).filter(Boolean);
}

export const rowsAndListsOf = (elements) =>
  [...new Set(elements.flatMap((element) => [element.closest(ROW), element.closest(LIST)]))].filter(Boolean);

// Runs a change, and then scrolls by as much as it has moved the first of the elements that it left in the page.
export function keepingInPlace(elements, change) {
  const before = new Map([...elements, ...rowsAndListsOf(elements)].map((element) => [element, top(element)]));
  const wasAtTop = scrollY === 0 || scrollY === scrolledTo;
  change();
  const anchor = [...before.keys()].find((element) => element.isConnected);
  if (!anchor) return release();
  const drift = Math.round(top(anchor) - before.get(anchor));
  if (!drift) return;
  const wanted = scrollY + drift - gapAbove;
  gapAbove = Math.max(-wanted, 0);
  makeRoom(wanted + innerHeight);
  scrollTo(scrollX, Math.max(wanted, 0));
  scrolledTo = wasAtTop && scrollY > 0 ? scrollY : null;
}

// Whether something new, such as a warning, has been scrolled out of sight.
export const hidesTop = () => scrollY === scrolledTo;

function release() {
  if (hidesTop()) scrollTo(scrollX, 0);
  [gapAbove, scrolledTo] = [0, null];
  makeRoom(0);
}

function makeRoom(height) {
  root.style.setProperty("--gap-above", `${gapAbove}px`);
  root.style.setProperty("--least-height", `${Math.ceil(height)}px`);
}
