// Keep the page live, and handle its forms and buttons. The server renders and escapes all of its HTML.

import { drawCharts } from "./charts.js";
import { morph } from "./morph.js";

const REFRESH_MS = 1000;
const LOADING_MS = 100;
const TIMEOUT_MS = 15000;
const TOAST_MS = 8000;

const live = document.getElementById("live");
let timer;
let toastTimer;
let loadingMs = LOADING_MS;
let latestRequest = 0;
let shownUrl = location.href;

// Refreshing. Pages poll, as a browser allows only six open streams to one server across all its tabs.

async function refresh() {
  clearTimeout(timer);
  if (document.hidden) return;
  const [request, url, start] = [++latestRequest, location.href, performance.now()];
  const page = await load(url);
  if (request !== latestRequest) return;
  document.getElementById("offline").hidden = Boolean(page);
  if (page) show(page, url);
  scheduleRefresh(page ? performance.now() - start : REFRESH_MS);
}

/** A page that is still loading is asked for sooner at first, and one that is slow to make less often. */
function scheduleRefresh(tookMs) {
  const isLoading = live.querySelector("[aria-busy=true]");
  timer = setTimeout(refresh, Math.max(isLoading ? loadingMs : REFRESH_MS, tookMs));
  loadingMs = isLoading ? Math.min(1.5 * loadingMs, REFRESH_MS) : LOADING_MS;
}

/** Return the page at that URL, or null if the dashboard does not answer with one. */
async function load(url) {
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    return page.getElementById("live") ? page : null;
  } catch {
    return null;
  }
}

function show(page, url) {
  const isNewView = url !== shownUrl;
  shownUrl = url;
  const pausedLog = isNewView ? null : logBeingRead();
  const focused = document.activeElement;
  document.title = page.title;
  morph(live, page.getElementById("live"), (element) => element === pausedLog || element.matches("dialog[open]"));
  if (!focused.isConnected && focused.href) [...document.links].find((link) => link.href === focused.href)?.focus();
  // Suspend gives way to Resume, and the other way round.
  if (!focused.isConnected && focused.dataset.dialog) document.querySelector("[data-dialog]")?.focus();
  drawCharts();
  if (isNewView) scrollToEndOfLog();
}

// The log follows its end, unless the user has scrolled up or selected some of it.

function logBeingRead() {
  const log = live.querySelector("[data-follow]");
  if (!log) return null;
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && log.contains(selection.anchorNode);
  return isSelected || log.scrollTop < -8 ? log : null;
}

function scrollToEndOfLog() {
  const log = live.querySelector("[data-follow]");
  if (log) log.scrollTop = 0;
  showWhetherPaused();
}

function showWhetherPaused() {
  document.body.classList.toggle("paused", Boolean(logBeingRead()));
}

// Forms and buttons.

/** Put a filter's values in the URL, so that the view can be reloaded and bookmarked. */
function applyFilter(form) {
  history.replaceState(null, "", `?${new URLSearchParams(new FormData(form))}`);
  refresh();
}

async function performAction(form) {
  const error = form.querySelector("[role=alert]");
  if (form.ariaBusy === "true") return;
  form.ariaBusy = "true";
  try {
    const response = await fetch(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
    const text = await response.text();
    if (response.ok) {
      form.closest("dialog").close();
      toast(text);
    } else {
      Object.assign(error, { textContent: text, hidden: false });
    }
  } catch {
    Object.assign(error, { textContent: "torchrelay ui did not answer; check the job before you try again", hidden: false });
  }
  form.ariaBusy = null;
  refresh();
}

function toast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element.textContent = ""), TOAST_MS);
}

const BUTTONS = {
  "[data-dialog]": (button) => {
    const dialog = document.getElementById(button.dataset.dialog);
    dialog.querySelector("form").reset();
    dialog.showModal();
  },
  "[data-close]": (button) => button.closest("dialog").close(),
  "[data-copy]": async (button) => {
    await navigator.clipboard.writeText(button.previousElementSibling.textContent);
    toast("Copied the command");
  },
  "[data-resume]": () => {
    getSelection().removeAllRanges();
    scrollToEndOfLog();
  },
};

document.addEventListener("click", ({ target }) => {
  for (const [selector, press] of Object.entries(BUTTONS)) if (target.matches(selector)) press(target);
});
document.addEventListener("submit", (event) => {
  event.preventDefault();
  (event.target.method === "post" ? performAction : applyFilter)(event.target);
});
for (const type of ["input", "change"]) {
  document.addEventListener(type, ({ target }) => {
    if (target.form?.dataset.submitOn === type) applyFilter(target.form);
  });
}
document.addEventListener("keydown", (event) => {
  const search = live.querySelector("[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, select")) return;
  event.preventDefault();
  search.focus();
});
document.addEventListener("scroll", showWhetherPaused, { capture: true });
document.addEventListener("selectionchange", showWhetherPaused);
document.addEventListener("visibilitychange", refresh);

drawCharts();
scheduleRefresh(0);
