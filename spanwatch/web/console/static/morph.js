// Changes the page into a fresh copy of it. Each row keeps its own element, so focus and a press stay with their row.

export const ROW = "[data-key], .items > li, tbody > tr";
export const LIST = ".items, tbody";
const OURS = ["open", "data-acted"]; // attributes that the user's actions set, and the server does not know

const isRow = (node) => node.matches?.(ROW);

function rowName(row) {
  const link = row.querySelector("a[href]");
  if (link) return `${link.getAttribute("href").split("?")[0]} ${link.textContent}`;
  return row.querySelector("time")?.title ?? row.firstElementChild?.textContent;
}

function identity(element) {
  const { nodeName, id, className, dataset } = element;
  if (isRow(element)) return `${nodeName} ${dataset.key || id || rowName(element)}`;
  const name = dataset.panel ?? dataset.title ?? element.querySelector(":scope > header h2")?.textContent;
  return `${nodeName} ${id} ${className} ${name}`;
}

// Text goes by the element before it, and nodes that look alike are numbered.
function childrenByKey(parent) {
  const [children, counts] = [new Map(), new Map()];
  let key = "";
  for (const node of parent.childNodes) {
    if (node.nodeType === Node.ELEMENT_NODE) {
      const name = identity(node);
      counts.set(name, (counts.get(name) ?? 0) + 1);
      key = `${name} ${counts.get(name)}`;
    } else key += node.nodeName;
    children.set(key, node);
  }
  return children;
}

// Each fresh child, after the old one that it continues, if any. A card whose heading has changed is the same card.
function pairs(old, fresh) {
  const [olds, freshes] = [childrenByKey(old), childrenByKey(fresh)];
  const isCard = (node) => node.matches?.(".card");
  const spareCards = [...olds].filter(([key, node]) => isCard(node) && !freshes.has(key)).map(([, node]) => node);
  return [...freshes].map(([key, node]) => [olds.get(key) ?? (isCard(node) ? spareCards.shift() : null), node]);
}

function copyAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (OURS.includes(name)) continue;
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
}

function markGone(node) {
  for (const row of isRow(node) ? [node] : node.querySelectorAll(ROW)) row.dataset.gone = "";
}

// `still` holds the elements that must stay. The lists among them keep their order, and grow only at their end.
// Returns whether that has held back a change.
export function morph(old, fresh, still) {
  // A form holds what the user has typed.
  if (old.isEqualNode(fresh) || old.nodeName === "FORM") return false;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return false;
  }
  copyAttributes(old, fresh);
  const olds = [...old.childNodes];
  let heldBack = false;
  const wanted = pairs(old, fresh).map(([twin, node]) => {
    if (twin && morph(twin, node, still)) heldBack = true;
    return twin ?? node;
  });

  const frozen = old.matches(LIST) && still.includes(old);
  const kept = new Set(wanted);
  for (const node of olds) {
    if (kept.has(node)) continue;
    if ((frozen && isRow(node)) || still.some((element) => node.contains(element))) markGone(node);
    else node.remove();
  }
  if (frozen) return extend(old, wanted.filter(isRow)) || heldBack;
  arrange(old, wanted, kept);
  return heldBack;
}

function arrange(parent, wanted, kept) {
  let next = parent.firstChild;
  for (const node of wanted) {
    const newRow = node.parentNode !== parent && isRow(node);
    while (next && !kept.has(next) && !newRow) next = next.nextSibling;
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// Adds the rows that belong at the end. Returns whether the list still differs from the server's.
function extend(list, rows) {
  list.append(...rows.slice(rows.findLastIndex((row) => row.parentNode === list) + 1));
  const shown = [...list.children].filter((row) => !row.matches("[data-gone][data-acted]"));
  return shown.length !== rows.length || shown.some((row, at) => row !== rows[at]);
}
