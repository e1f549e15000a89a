// Makes a form act once, on what its sender saw. The broker also refuses one that comes twice.

import { on } from "./on.js";

// A person who has stopped a slow request can send the form again after this long.
const RESEND_AFTER_MS = 10000;

// Reloading the answer to a form, or going back to it, opens a page and sends nothing.
if (document.body.dataset.address) history.replaceState(null, "", document.body.dataset.address);

let sentAt = -Infinity;
addEventListener("pageshow", () => (sentAt = -Infinity));

on("submit", "[method=post]", (form, event) => {
  if (form.dataset.confirm) {
    event.preventDefault();
    ask(form);
  } else if (event.timeStamp - sentAt < RESEND_AFTER_MS) {
    event.preventDefault(); // the first click's answer may hold a secret, and must not be dropped
  } else {
    sentAt = event.timeStamp;
  }
});

on("click", "[data-close]", (button) => button.closest("dialog").close());

function ask(form) {
  // A live update may change or remove the form while the question is open, so send a copy.
  const copy = form.cloneNode(true);
  const dialog = document.getElementById("confirm");
  const note = dialog.querySelector("[name=note]");
  note.value = "";
  note.closest("label").hidden = !("noted" in form.dataset);
  dialog.querySelector("#question").textContent = form.dataset.confirm;
  dialog.querySelector("[value=yes]").textContent = form.querySelector("button").textContent;
  dialog.returnValue = "";
  dialog.onclose = () => {
    if (dialog.returnValue !== "yes") return;
    copy.hidden = true;
    copy.append(note.cloneNode());
    document.body.append(copy);
    copy.submit();
  };
  dialog.showModal();
  dialog.querySelector("[data-close]").focus();
}
