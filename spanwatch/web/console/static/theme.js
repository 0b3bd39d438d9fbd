// The switch between light and dark. Until it is pressed, the system's setting holds.

const root = document.documentElement;

if (localStorage.theme) root.dataset.theme = localStorage.theme;

document.querySelector("[data-theme-switch]")?.addEventListener("click", () => {
  const dark = getComputedStyle(root).getPropertyValue("--is-dark").trim() === "1";
  root.dataset.theme = localStorage.theme = dark ? "light" : "dark";
});
