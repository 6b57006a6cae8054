// @ts-check
// Draws what is above the list: the summary, the bar, the banners and a button for each group.

import { byId, draw, drawText, make } from "./dom.js";
import { GROUPS, STATUSES, statusOf } from "./filter.js";

/** @typedef {import("./api.js").Overview} Overview */

/** @param {string} tag @param {string} state @param {Record<string, unknown>} properties */
function coloured(tag, state, properties = {}) {
  const element = make(tag, { hidden: true, ...properties });
  element.dataset.state = state;
  return element;
}

export const buttons = GROUPS.map((group) => ({ group, button: coloured("button", group.id, { type: "button" }) }));
const barParts = STATUSES.filter((status) => !["unknown", "retired"].includes(status))
  .reverse()
  .map((status) => ({ status, part: coloured("span", status) }));
byId("states").append(...buttons.map(({ button }) => button));
byId("bar").append(...barParts.map(({ part }) => part));

/** @param {Overview} overview */
function drawRollout({ rollout, machines }) {
  const banner = byId("rollout");
  banner.hidden = !rollout;
  banner.dataset.state = rollout?.is_stopped ? "failed" : "installing";
  draw(banner, rollout, () => {
    if (!rollout) return [];
    const machine = machines.find((row) => row.name === rollout.machine);
    const headline = rollout.headline.replace(/^./, (letter) => letter.toUpperCase());
    return [
      make(machine ? "a" : "strong", machine ? { href: `#${machine.mac}` } : {}, headline),
      make("div", { className: "cause" }, rollout.detail),
      rollout.is_stopped
        ? make("small", {}, "Fix the cause and run rollout again, or dismiss this with rollout --cancel.")
        : make("progress", { max: rollout.total, value: rollout.done, ariaLabel: "Rollout" }),
    ];
  });
}

/** @param {Overview} overview */
function drawRotation({ rotation }) {
  const banner = byId("rotation");
  banner.hidden = !rotation;
  banner.dataset.state = { stopped: "failed", waiting: "pending" }[rotation?.state ?? ""] ?? "installing";
  draw(banner, rotation, () => {
    if (!rotation) return [];
    const advice = rotation.command ? [make("small", {}, `To go on, run: ${rotation.command}`)] : [];
    return [make("strong", {}, rotation.headline), make("div", { className: "cause" }, rotation.detail), ...advice];
  });
}

/** @param {Overview} overview @param {string} chosenGroup */
export function drawHeader(overview, chosenGroup) {
  const { cluster, machines, problems, rollout } = overview;
  const counts = Object.fromEntries(GROUPS.map((group) => [group.id, machines.filter(group.has).length]));
  for (const { group, button } of buttons) {
    drawText(button, `${counts[group.id]} ${group.label}`);
    button.ariaPressed = String(group.id === chosenGroup);
    button.hidden = counts[group.id] === 0 && group.id !== chosenGroup;
  }
  for (const { status, part } of barParts) {
    const count = machines.filter((row) => statusOf(row) === status).length;
    part.hidden = count === 0;
    part.style.flexGrow = String(count);
  }
  const troubles = GROUPS.filter(({ id }) => ["failed", "unreachable", "not_ready"].includes(id) && counts[id]);
  const summary = [
    `${counts.enrolled} of ${machines.length - counts.unknown - counts.retired} enrolled`,
    ...troubles.map(({ id, label }) => `${counts[id]} ${label}`),
  ].join(", ");
  drawText(byId("cluster"), cluster);
  drawText(byId("summary"), summary);
  document.title = [summary, rollout?.headline, cluster].filter(Boolean).join(" · ");
  // A problem that is too long scrolls, and the keyboard can do that only if it has the focus.
  draw(byId("problems"), problems, () => problems.map((text) => make("p", { tabIndex: 0 }, text)));
  drawRotation(overview);
  drawRollout(overview);
}

/**
 * Shows the warning that the page is out of date, both over the list and over a machine's details.
 * @param {string} warning An empty text removes it.
 */
export function drawOffline(warning) {
  document.querySelectorAll(".offline").forEach((element) => drawText(element, warning));
  document.body.classList.toggle("stale", Boolean(warning));
  if (warning) document.title = `No answer · ${byId("cluster").textContent}`;
}
