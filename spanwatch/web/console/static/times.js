// The server writes times in UTC. This shows them, and reads those that are typed, in the reader's zone.

// As 2026-03-01T09:30:00, by the reader's clock.
function local(date) {
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

export function localise(page) {
  for (const time of page.querySelectorAll("time[datetime]")) {
    const text = local(new Date(time.dateTime)).replace("T", " ");
    if (time.hasAttribute("data-local")) time.textContent = text;
    else time.title = text;
  }
  for (const input of page.querySelectorAll("input[data-time]")) {
    input.defaultValue = local(new Date(input.dataset.time * 1000)).slice(0, 16);
  }
  for (const zone of page.querySelectorAll("[data-zone]")) zone.textContent = Intl.DateTimeFormat().resolvedOptions().timeZone;
}

document.addEventListener("formdata", ({ target, formData }) => {
  for (const input of target.querySelectorAll(".range [type=datetime-local]")) {
    if (input.value) formData.set(input.name, new Date(input.value).toISOString());
    else formData.delete(input.name);
  }
});

localise(document);
