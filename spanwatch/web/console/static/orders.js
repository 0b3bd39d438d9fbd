// Sends the orders of the page's buttons, each of them once.

import { answers, askWho, dialog, form, prepare, showProblem } from "./dialog.js";
import { refresh, showLatest } from "./live.js";
import { noteOutcome } from "./outcomes.js";
import { Problem, post, serverNow, signIn } from "./requests.js";

const SECOND_LOOK_MS = 600; // history takes a moment to show an order

let order; // the button that was pressed, and a key by which the server knows a repeat of that press
let sending = Promise.resolve();
let lastClickOrdered = false;

function fieldsOf({ button, overrules }) {
  const { until, ...fields } = JSON.parse(button.dataset.body);
  if (overrules) delete fields.seen;
  // Never for longer than the first time: the server's clock is known only roughly, and it has a limit.
  if (until) fields.seconds = Math.min(fields.seconds, until - serverNow());
  if (until && fields.seconds <= 0) throw new Problem("It would have ended by now anyway, so there is nothing to undo.");
  return { ...fields, ...answers() };
}

// Returns whether the order has all that it needs now.
async function signInAsOperator() {
  const account = (await signIn(form.dataset.signIn, form.token.value)).querySelector(".account");
  document.querySelector(".account").replaceWith(account);
  form.author.value = ""; // whoever typed it last may have been someone else
  askWho(account);
  showProblem("");
  return form.reportValidity();
}

async function send(order) {
  const { button, key } = order;
  button.ariaBusy = true;
  try {
    if (form.token.willValidate && !(await signInAsOperator())) return;
    const answer = await post(button.dataset.post, fieldsOf(order), { "Idempotency-Key": key });
    if (answer.problem) throw new Problem(answer.problem); // it was taken, but did not have its effect
    noteOutcome(button, answer);
    dialog.close();
    getSelection().removeAllRanges();
  } catch (error) {
    if (!(error instanceof Problem)) throw error;
    order.overrules ||= error.status === 409; // they are told of the other person's verdict, and may insist
    if (error.status === 401 || /operator token/.test(error.message)) askWho(document.querySelector(".account"), true);
    return showProblem(error.message);
  } finally {
    button.ariaBusy = null;
  }
  // What an order for the whole page makes, such as a new silence, is what the user wants to see next.
  const update = button.closest("[data-key]") ? refresh : showLatest;
  update();
  setTimeout(update, SECOND_LOOK_MS);
}

function hasNothingToDo(button) {
  if (button.matches(".undo")) return !button.parentNode.querySelector("[aria-pressed=true]");
  return button.ariaPressed === "true";
}

async function press(button) {
  if (dialog.open || hasNothingToDo(button)) return;
  order = { button, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  prepare(button);
  if (form.checkValidity()) await send(order);
  else dialog.showModal();
}

// One at a time, so that a second press finds the first one done.
const inTurn = (step) => (sending = sending.then(step).catch(reportError));

// By the second click of a double click, something else may lie under the pointer.
const isSecondClick = (event) => event.detail > 1 && lastClickOrdered;

function onClick(event) {
  if (isSecondClick(event)) {
    event.preventDefault();
    return event.stopPropagation();
  }
  lastClickOrdered = Boolean(event.target.closest("button[data-post], dialog button"));
  const button = event.target.closest("button[data-post]");
  if (button && !button.ariaBusy) inTurn(() => press(button));
}

document.addEventListener("click", onClick, { capture: true });
document.addEventListener("mousedown", (event) => isSecondClick(event) && event.preventDefault()); // it would select text

document.body.classList.add("listening");

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!order.button.ariaBusy) inTurn(() => dialog.open && send(order));
});
