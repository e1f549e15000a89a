// Keeps the page up to date by fetching it again, and says so when it can't.

import { morph } from "./morph.js";

const EVERY_MS = 2000;
const HIDDEN_EVERY_MS = 20000; // only the tab's title is seen
const TIMEOUT_MS = 8000;

let timer;
let latest = 0;
let updatedAt = new Date();

export async function refresh() {
  if (!document.querySelector("[data-live]")) return;
  clearTimeout(timer);
  const mine = ++latest;
  const { page, trouble } = await fetchPage();
  if (mine !== latest) return; // the filters changed meanwhile
  if (page) show(page);
  reportStale(trouble);
  timer = setTimeout(refresh, document.hidden ? HIDDEN_EVERY_MS : EVERY_MS);
}

async function fetchPage() {
  try {
    const answer = await fetch(location.href, {
      headers: { "X-Live": "1" },
      redirect: "manual",
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    if (answer.type === "opaqueredirect") return { trouble: "You are signed out; reload to sign in." };
    if (!answer.ok) return { trouble: `The broker answers ${answer.status}. Still trying.` };
    return { page: new DOMParser().parseFromString(await answer.text(), "text/html") };
  } catch {
    return { trouble: "The broker can't be reached. Still trying." };
  }
}

function show(page) {
  const focused = document.activeElement;
  for (const fresh of page.querySelectorAll("[data-live]")) {
    morph(document.getElementById(fresh.id), fresh);
  }
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  document.title = page.title;
  updatedAt = new Date();
  document.dispatchEvent(new Event("updated"));
}

function reportStale(trouble) {
  const banner = document.getElementById("stale");
  const text = trouble ? `Stale since ${updatedAt.toLocaleTimeString()}. ${trouble}` : "";
  if (banner.textContent !== text) banner.textContent = text;
}

timer = setTimeout(refresh, EVERY_MS);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
