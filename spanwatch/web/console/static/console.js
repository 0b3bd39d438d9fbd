// Keeps the page live, and sends its buttons' orders to the API. Reading needs none of this.

import "./theme.js";
import "./live.js";
import "./orders.js";

document.addEventListener("change", ({ target }) => target.closest("form.filters")?.requestSubmit());

// After Back a browser refills forms with what was chosen last, which is the filter of the page that came next.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted && performance.getEntriesByType("navigation")[0]?.type !== "back_forward") return;
  setTimeout(() => [...document.forms].forEach((form) => form.reset()));
});
