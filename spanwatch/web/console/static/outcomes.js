// Shows on a row what was done to it, for as long as the server's copy of the row does not.

const SETTLE_MS = 5000; // the server's pages may take this long to show an order

const outcomes = new WeakMap(); // by row: the title of the button that was pressed, and when

export function noteOutcome(button, answer) {
  const row = button.closest("[data-key]");
  if (!row) return;
  // To undo the end of a silence or an order is to give it again, and the row now stands for the new one.
  if (button.matches(".undo") && answer.id) row.dataset.key = answer.id;
  row.dataset.acted = "";
  outcomes.set(row, { title: button.dataset.title, at: performance.now() });
  showOutcomes();
}

export function showOutcomes() {
  for (const row of document.querySelectorAll("[data-acted]")) {
    const { title, at } = outcomes.get(row);
    if (!row.matches("[data-gone]") && performance.now() - at > SETTLE_MS) continue;
    for (const button of row.querySelectorAll("button[aria-pressed]")) {
      button.ariaPressed = button.dataset.title === title;
    }
  }
}
