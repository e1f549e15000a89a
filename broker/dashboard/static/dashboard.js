// Conveniences on top of pages that are plain links and forms.

import { refresh } from "./live.js";

const TYPING_MS = 150;
const TOAST_MS = 6000;

function on(type, selector, handle) {
  document.addEventListener(type, (event) => {
    const target = event.target.closest?.(selector);
    if (target) handle(target, event);
  });
}

// Toasts

const toast = document.getElementById("toast");
let fading;

function tell(text) {
  toast.textContent = text;
  clearTimeout(fading);
  fading = setTimeout(() => toast.replaceChildren(), TOAST_MS);
}

if (toast.textContent) tell(toast.textContent);

// Filters apply as they are typed, and stay in the address.

let typing;

on("input", "[data-filters]", (form) => {
  const given = [...new FormData(form)].filter(([, value]) => value);
  const address = new URL(form.action);
  address.search = new URLSearchParams(given);
  clearTimeout(typing);
  typing = setTimeout(() => {
    history.replaceState(null, "", address);
    refresh();
  }, TYPING_MS);
});

on("keydown", "body", (_, event) => {
  const search = document.getElementById("q");
  if (event.key !== "/" || !search || event.target === search) return;
  event.preventDefault();
  search.select();
});

// Copying

on("click", "[data-copy]", async (button) => {
  const code = button.parentElement.querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    tell("Copied.");
  } catch {
    // Browsers close the clipboard to pages on plain HTTP.
    getSelection().selectAllChildren(code);
    tell("Selected. Copy it with the keyboard.");
  }
});

// Asking for confirmation

on("submit", "[data-confirm]", (form, event) => {
  event.preventDefault();
  const dialog = document.getElementById("confirm");
  dialog.querySelector("#question").textContent = form.dataset.confirm;
  dialog.querySelector("[value=yes]").textContent = form.querySelector("button").textContent;
  dialog.returnValue = "";
  dialog.onclose = () => dialog.returnValue === "yes" && form.submit();
  dialog.showModal();
});

// Selecting keys

const keyBoxes = () => [...document.querySelectorAll("[form=bulk]")];

function countSelected() {
  const all = document.getElementById("select-all");
  if (!all) return;
  const count = keyBoxes().filter((box) => box.checked).length;
  all.checked = count > 0 && count === keyBoxes().length;
  all.indeterminate = count > 0 && !all.checked;
  document.getElementById("selected").textContent = count ? `${count} selected` : "";
}

on("change", "#select-all", (all) => keyBoxes().forEach((box) => (box.checked = all.checked)));
on("change", "#held", countSelected);
document.addEventListener("updated", countSelected);
