// Conveniences on top of pages that are plain links and forms.

import "./forms.js";
import { refresh } from "./live.js";
import { on } from "./on.js";

const TYPING_MS = 150;
const TOAST_MS = 6000;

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

// The ticks outlast a look at the confirmation, unless it is confirmed.
const ticked = () => keyBoxes().filter((box) => box.checked).map((box) => box.value);
on("submit", "#bulk", () => sessionStorage.setItem("ticked", ticked().join(" ")));
on("submit", "#decision", () => sessionStorage.removeItem("ticked"));

if (keyBoxes().length) {
  const earlier = sessionStorage.getItem("ticked")?.split(" ") ?? [];
  sessionStorage.removeItem("ticked");
  for (const box of keyBoxes()) box.checked ||= earlier.includes(box.value);
  countSelected();
}
