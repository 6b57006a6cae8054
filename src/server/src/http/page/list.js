// @ts-check
// Draws the table of machines.

import { byId, command, draw, drawText, make } from "./dom.js";
import { DRIFTS, statusOf } from "./filter.js";

/** @typedef {import("./api.js").Row} Row */

const PAGE_ROWS = 1000;
/** What a row says about the machine's step in a rollout. */
const STEP_LABELS = new Map([
  ["working", "upgrading"],
  ["failed", "rollout failed"],
]);

let rowLimit = PAGE_ROWS;
/** @type {Map<string, HTMLElement>} */
let linesByMac = new Map();

/** @param {string} time @param {string} now */
function distance(time, now) {
  const seconds = Math.abs(Date.parse(now) - Date.parse(time)) / 1000;
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
}

/** @type {(time: string, now: string) => string} */
const relative = (time, now) => (time > now ? `in ${distance(time, now)}` : `${distance(time, now)} ago`);

/** @param {Row} row @param {string} now */
function drawRow(row, now) {
  const cell = (/** @type {string} */ className) => make("td", { className });
  const line = linesByMac.get(row.mac) ?? make("tr", {}, ...["name", "state", "detail", "expiry", "heard"].map(cell));
  const [name, state, detail, expiry, lastHeard] = line.children;
  line.dataset.state = statusOf(row);
  line.classList.toggle("attention", row.needs_attention);
  draw(name, [row.name, row.role, row.addresses[0]], () => [
    make("a", { href: `#${row.mac}` }, row.name || row.mac),
    row.name && make("small", {}, `${row.addresses[0] ?? row.mac} · ${row.role}`),
  ]);
  const states = [STEP_LABELS.get(row.rollout ?? ""), row.health?.replace("_", " ") ?? row.state].filter(Boolean);
  const drifts = DRIFTS.filter((drift) => drift.has(row)).map((drift) => drift.label);
  draw(state, [states, drifts], () => [
    states[0],
    ...states.slice(1).map((text) => make("small", {}, text)),
    ...drifts.map((text) => make("small", { className: "drift" }, text)),
  ]);
  draw(detail, [row.detail, row.percent, row.command], () => [
    make("div", { className: "cause" }, row.detail),
    row.percent !== null && make("progress", { max: 100, value: row.percent, ariaLabel: "Progress" }),
    command(row.command),
  ]);
  drawText(expiry, row.expires ? relative(row.expires, now) : "");
  drawText(lastHeard, row.last_heard ? relative(row.last_heard, now) : "never");
  return line;
}

/** @param {import("./api.js").Overview} overview @param {Row[]} chosen */
export function drawList(overview, chosen) {
  const [body, focused] = [byId("rows"), document.activeElement];
  const lines = new Map(chosen.slice(0, rowLimit).map((row) => [row.mac, drawRow(row, overview.now)]));
  linesByMac.forEach((line, mac) => lines.has(mac) || line.remove());
  linesByMac = lines;
  let next = body.firstElementChild;
  for (const line of lines.values()) {
    if (line === next) next = next.nextElementSibling;
    else body.insertBefore(line, next);
  }
  // A row that is moved loses the focus.
  if (focused instanceof HTMLElement && focused !== document.activeElement) focused.focus({ preventScroll: true });
  byId("empty").hidden = chosen.length > 0;
  byId("empty").textContent = overview.machines.length ? "No machine matches." : "The cluster file lists no machine.";
  byId("more").hidden = chosen.length <= rowLimit;
  byId("more").textContent = `Show more (${chosen.length - rowLimit} left)`;
}

export function raiseRowLimit() {
  rowLimit += PAGE_ROWS;
}

/** @param {string} mac */
export const linkTo = (mac) => linesByMac.get(mac)?.querySelector("a");
