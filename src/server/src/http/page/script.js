// @ts-check
// Polls the server, and connects the filter and the keyboard to the parts of the page.

import { DEADLINE_MS, ServerError, getOverview } from "./api.js";
import { dialog, followUrl, refreshDetails } from "./details.js";
import { byId } from "./dom.js";
import { choose, filterFromUrl, singleMatch, storeInUrl } from "./filter.js";
import { buttons, drawHeader, drawOffline } from "./header.js";
import { drawList, raiseRowLimit } from "./list.js";

const POLL_MS = 1000;

const input = /** @type {HTMLInputElement} */ (byId("filter"));
/** @type {?import("./api.js").Overview} */
let overview = null;
let filter = filterFromUrl();
/** Why the page is out of date, or empty if it is not. */
let warning = "";

function drawAll() {
  if (overview) {
    drawHeader(overview, filter.group);
    drawList(overview, choose(overview.machines, filter));
  }
  drawOffline(warning);
}

async function poll() {
  const started = performance.now();
  try {
    [overview, warning] = [await getOverview(), ""];
  } catch (error) {
    const cause = error instanceof ServerError ? `reports an error: ${error.message}` : "does not answer";
    warning = `The server ${cause}${overview ? `; this is the state as of ${overview.now}` : ""}.`;
  }
  try {
    drawAll();
    if (!warning) await refreshDetails();
  } finally {
    // The page polls less often for a large fleet, on a slow device, and in a hidden tab.
    const pause = Math.min(4 * (performance.now() - started), DEADLINE_MS);
    setTimeout(poll, Math.max(POLL_MS * (document.hidden ? 5 : 1), pause));
  }
}

/** @param {Partial<import("./filter.js").Filter>} change */
function changeFilter(change) {
  filter = { ...filter, ...change };
  drawAll();
  storeInUrl(filter);
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (dialog.open || event.ctrlKey || event.metaKey || event.altKey) return;
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const links = [...byId("rows").querySelectorAll("a")];
  const at = links.findIndex((link) => link === document.activeElement);
  const isInFilter = document.activeElement === input;
  const match = event.key === "Enter" && isInFilter && singleMatch(overview?.machines ?? [], filter);
  if (match) location.hash = match.mac;
  else if (event.key === "/" && !isInFilter) input.focus();
  else if (step && (at >= 0 || isInFilter)) (at + step < 0 ? input : links[at + step])?.focus();
  else return;
  event.preventDefault();
}

input.value = filter.text;
input.oninput = () => changeFilter({ text: input.value });
for (const { group, button } of buttons) {
  button.onclick = () => changeFilter({ group: filter.group === group.id ? "" : group.id });
}
byId("more").onclick = () => {
  raiseRowLimit();
  drawAll();
};
addEventListener("keydown", onKey);
addEventListener("popstate", () => {
  filter = filterFromUrl();
  input.value = filter.text;
  drawAll();
});
followUrl();
void poll();
